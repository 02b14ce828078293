"""Rewrites what g++ cannot compile in preprocessed CUDA: inline PTX and shared variables.

Every line keeps its number, so messages point into the kernel's own files.
"""

import re
from collections.abc import Callable

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_ASM = re.compile(rf"\basm\b(?:\s+volatile)?\s*\(((?:{_STRING}|[^\";])*)\)(?=\s*;)")
_SHARED = re.compile(r"(extern\s+)?__shared__\s+([^;]*);")
_LINE_MARKER = re.compile(r"^#.*$", re.MULTILINE)
_INPUT_TYPES = {"h": "unsigned short", "r": "unsigned", "n": "int", "l": "size_t", "f": "float"}


def translate(text: str, is_known: Callable[[str], bool]) -> str:
    """`is_known` says whether the emulator has a function of this name."""
    functions = set()

    def function(opcode: str) -> str:
        if not is_known(name := "ptx_" + re.sub(r"\W", "_", opcode)):
            raise NotImplementedError(f"{opcode} is not emulated: add it to instructions.cpp")
        functions.add(name)
        return name

    text = _ASM.sub(lambda found: _asm(found[1], function) + _line_breaks(found[0]), text)
    text = _SHARED.sub(lambda found: _shared(*found.groups()) + _line_breaks(found[0]), text)
    return "".join(f'extern "C" void {f}(const void* const*);\n' for f in sorted(functions)) + text


def _asm(arguments: str, function: Callable[[str], str]) -> str:
    """Each instruction becomes a call, which is given the addresses of its operands."""
    template, *sections = _split(_flat(arguments), ":")
    template = "".join(part[1:-1] for part in re.findall(_STRING, template))
    operands = [operand for section in sections[:2] for operand in _split(section, ",") if operand]
    instructions = re.findall(r"[@.a-z][^;]*", re.sub(r"\\[nt]", " ", template))
    if not instructions:
        return ""
    code = [_operand(f"ptx_{number}", operand) for number, operand in enumerate(operands)]
    code += [_instruction(instruction, function) for instruction in instructions]
    return f"do {{ {' '.join(code)} }} while (0)"


def _operand(name: str, operand: str) -> str:
    _, constraint, expression = operand.split('"', 2)
    if constraint[0] in "=+":
        return f"auto& {name} = {expression};"
    return f"const auto {name} = ({_INPUT_TYPES[constraint]}){expression};"


def _instruction(text: str, function: Callable[[str], str]) -> str:
    if text.startswith(".reg"):
        names = re.findall(r"\w+", text)[2:]
        return " ".join(f"size_t ptx_{name} = 0;" for name in names)
    negation, predicate, opcode, rest = re.fullmatch(r"(?:@(!?)(\w+)\s+)?(\S+)(.*)", text).groups()
    words = re.findall(r"[^\s,{}\[\]]+", rest)
    if not all(re.fullmatch(r"%\d+|[a-z]\w*|\d+|0x\w+", word) for word in words):
        raise NotImplementedError(f"the operands of {text!r} are not emulated")
    literals = "".join(
        f"const size_t ptx_is_{w} = {w}; " for w in sorted({*words}) if w[0].isdigit()
    )
    names = [f"&ptx_is_{w}" if w[0].isdigit() else f"&ptx_{w.lstrip('%')}" for w in words]
    guard = f"if ({negation}ptx_{predicate}) " if predicate else ""
    operands = f"const void* ptx_operands[] = {{{', '.join(names) or 'nullptr'}}};"
    return f"{guard}{{ {literals}{operands} {function(opcode)}(ptx_operands); }}"


def _shared(extern: str | None, declaration: str) -> str:
    """Blocks run in turn, so a static variable can serve them all."""
    parts = _split(_flat(declaration), ",")
    names = [re.search(r"(\w+)\s*(\[.*)?$", part)[1] for part in parts]
    if extern:
        element = re.sub(r"__align__\(.*?\)|\w+\s*\[\s*\]", "", parts[0])
        return f"auto* const {names[0]} = ({element}*)emulator_dynamic_shared();"
    announcements = (f"emulator_static_shared(&{name}, sizeof {name});" for name in names)
    return f"static {' = {}, '.join(parts)} = {{}}; {' '.join(announcements)}"


def _split(text: str, separator: str) -> list[str]:
    """Separators within strings and brackets do not count."""
    parts, depth = [""], 0
    for token in re.findall(rf"{_STRING}|.", text):
        depth += (token in "([{") - (token in ")]}")
        if token == separator and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _flat(text: str) -> str:
    return _LINE_MARKER.sub("", text).replace("\n", " ")


def _line_breaks(text: str) -> str:
    return "".join(re.findall(r"\n(?:#.*)?", text))
