"""From a Graph, fetches and feeds to the Program of one step."""
