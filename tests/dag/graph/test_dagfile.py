import pytest

from dag.graph.dagfile import format_dag, read_dag
from dag.graph.nodes import Graph
from shared.errors import BadInput


def read(tmp_path, text):
    path = tmp_path / "dag"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return read_dag(path)


@pytest.mark.parametrize(
    "text",
    [
        "input a\na b \nb",
        "\ufeffMy network\r\n\r\nInput\ta\r\na  b # the head\r\nb\r\n",
        "input -> a\na -> b\nb\n",
        '"input";"a"\n"a";"b"\n"b";\n',
        "b\na b\ninput a\n",
        "input a\na b\na b\nb\n",
    ],
)
def test_ways_of_typing_a_chain_mean_the_same(tmp_path, text):
    assert list(read(tmp_path, text).predecessors.items()) == [("input", []), ("a", ["input"]), ("b", ["a"])]


def test_inputs_come_in_the_order_of_their_lines(tmp_path):
    assert read(tmp_path, "input a b\nb cat\na cat\ncat").predecessors["cat"] == ["b", "a"]


def test_odd_names_survive_a_round_trip(tmp_path):
    names = ["input", "a b", "#1,2;", "->", "Input", "卷积/50%", "output"]
    graph = Graph({name: [(names[i - 1], 0)] if i else [] for i, name in enumerate(names)})
    assert read(tmp_path, format_dag(graph)).graph().args == graph.args


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input conv\nconv rleu\nrelu", "line 2: unknown node 'rleu'.*Did you mean 'relu'"),
        ("input a\na b\nb a c\nc", "line 3: this closes a cycle, a -> b -> a"),
        ("a b\nb", "no line that starts with 'input'"),
        ("input a\na\nb", "line 3: nothing feeds 'b'"),
        ("input a\na".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text).check_connected()
