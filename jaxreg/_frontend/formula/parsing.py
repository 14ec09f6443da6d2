"""Parse a formula with formulaic, and reject arithmetic that its grammar would ignore."""

import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from formulaic import SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token

_PARSER = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)
_STRING_OR_QUOTED_NAME = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")

type Node = ASTNode | Token


def encode_name(name: str) -> str:
    """Return a Python identifier for any column name.

    formulaic's own aliases fail on keywords, and draw from NumPy's global random state.
    """
    is_plain = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    return name if is_plain and not keyword.iskeyword(name) else f"_quoted_{name.encode().hex()}_"


def decode_names(text: str, quote: str = "") -> str:
    """Invert `encode_name` throughout `text`, and put `quote` around each decoded name."""
    pattern = r"_quoted_((?:[0-9a-f]{2})*)_"
    return re.sub(pattern, lambda match: quote + bytes.fromhex(match[1]).decode() + quote, text)


@contextmanager
def _translate_syntax_errors() -> Iterator[None]:
    try:
        yield
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            "The formula is not valid. Put Python code inside I(...), and other names in "
            f"backticks. {decode_names(str(error), '`')}"
        ) from error


def _walk_tree(root: Node) -> Iterator[Node]:
    """Yield every node, parents first and from left to right."""
    stack = [root]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(list(getattr(node, "args", ()))))


def parse_formula(text: str) -> tuple[list[str], Node]:
    """Return the expression of each response, and the syntax tree of the right side."""
    encoded = _STRING_OR_QUOTED_NAME.sub(lambda match: match[1] or encode_name(match[2]), text)
    with _translate_syntax_errors():
        tokens = list(_PARSER.get_tokens(encoded))
        for token in tokens:
            if token.kind is Token.Kind.NAME:
                token.token = encode_name(token.token)
        tree = _PARSER.get_ast_from_tokens(tokens, context={})
    if not isinstance(tree, ASTNode) or (tree.operator.symbol, tree.operator.arity) != ("~", 2):
        raise ValueError(f"A formula has the form 'y ~ a + b'; got {text!r}.")
    left, right = tree.args
    responses = []
    for node in _walk_tree(left):
        if isinstance(node, Token) and node.kind is not Token.Kind.VALUE:
            responses.append(node.token)
        elif isinstance(node, Token) or node.operator.symbol != "+":
            raise ValueError(
                f"The left side of {text!r} can only list responses, joined by '+'. Put "
                f"arithmetic inside I(...), as in 'I({text.partition('~')[0].strip()}) ~ ...'."
            )
    return list(dict.fromkeys(responses)), right


def expand_terms(tree: Node, dot_columns: Iterable[str]) -> SimpleFormula:
    """Return the terms of a right side, in which the dot stands for `dot_columns`."""
    context = {
        "__formulaic_variables_available__": list(dot_columns),
        "__formulaic_variables_used_lhs__": [],
    }

    def expand_node(node: Node) -> SimpleFormula:
        with _translate_syntax_errors():
            return SimpleFormula(_PARSER.get_terms_from_ast(node, context=context).root)

    for node in _walk_tree(tree):
        if isinstance(node, Token) or node.operator.symbol not in ("**", "^", "*", ":"):
            continue
        left, right = node.args
        is_self_product = isinstance(left, Token) and left == right
        if is_self_product or node.operator.symbol in ("**", "^"):
            terms = [decode_names(str(term), "`") for term in expand_node(left) if term.degree]
            if len(terms) == 1:
                raise ValueError(
                    f"In a formula, {node.operator.symbol!r} makes interactions, so it leaves "
                    f"{terms[0]} unchanged. For a power, write "
                    f"I({terms[0]}**{2 if is_self_product else right})."
                )
    return expand_node(tree)
