description: Blocks that turn bytes into text
blocks:
  # One string from a vector of bytes. What is not printable ASCII becomes a line break.
  text_of(bytes):
    letters: gather(alphabet, where((bytes >= 32) & (bytes < 127), bytes - 32, 95))
    return: scan(add, letters, '')[-1]
nodes:
  alphabet: >-
    constant([' ', '!', '"', '\x23', '$', '%', '&', "'", '(', ')', '*', '+', ',', '-', '.', '/', '0', '1', '2',
    '3', '4', '5', '6', '7', '8', '9', ':', ';', '<', '=', '>', '?', '@', 'A', 'B', 'C', 'D', 'E',
    'F', 'G', 'H', 'I', 'J', 'K', 'L', 'M', 'N', 'O', 'P', 'Q', 'R', 'S', 'T', 'U', 'V', 'W', 'X',
    'Y', 'Z', '[', '\\', ']', '^', '_', '`', 'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i', 'j', 'k',
    'l', 'm', 'n', 'o', 'p', 'q', 'r', 's', 't', 'u', 'v', 'w', 'x', 'y', 'z', '{', '|', '}', '~', '\n'])
