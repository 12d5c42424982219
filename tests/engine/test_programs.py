"""The listing of a Program."""

import textwrap

import numpy as np

from support import graph_of
from tfl.engine.program.ir import Program
from tfl.engine.program.printer import program_text
from tfl.engine.program.simplify import simplify
from tfl.engine.runtime.step_program import Mode, lower


def program_of(text, **feeds):
    graph = graph_of(text)
    program = lower(graph, [graph.names["y"]], {graph.names[k]: v for k, v in feeds.items()}, Mode())[1]
    return simplify(Program(program.inputs[4:], program.outputs[:1]))


def test_a_listing_shows_types_attributes_bodies_and_nodes():
    graph = """
        nodes:
          x: placeholder(float32, [n, 2])
          sums: scan(add, x, constant([0.1, 2.0]))
          y: reduce_max(sums, 1)
    """
    assert program_text(program_of(graph, x=np.ones((3, 2), np.float32))) == textwrap.dedent("""\
        program {
          %0: float32[3, 2] = input
          %1: float32[2] = constant([0.1, 2.0])  # sums/constant_1
          %2: float32[2], %3: float32[3, 2] = scan(%1, %0, carried=1, sliced=1, length=3, reverse=False)  # sums
            body {
              %4: float32[2] = input
              %5: float32[2] = input
              %6: float32[2] = add(%4, %5)  # sums.return
              return %6, %6
            }
          %7: float32[3] = reduce(%3, kind=maximum, axes=[1])  # y
          return %7
        }
    """)
