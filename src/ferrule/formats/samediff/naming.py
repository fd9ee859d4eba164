"""How a node names its op: by a hash, or by a number that means something only within a family and a layout."""

from __future__ import annotations

from functools import cache

_MASK = (1 << 64) - 1
LOGIC = 119
# The OpType of hashed ops, and the families whose second operand is in the node, by whether the layout is legacy.
CUSTOM = {False: 21, True: 11}
SCALAR_FAMILIES = {False: (10, 11), True: (3,)}

# Where the name of ND4J's Java class is not the one that is hashed.
JAVA_NAMES = {
    "matmul": "mmul",
    "strided_slice": "stridedslice",
    "create_list": "tensorarrayv3",
    **{f"{verb}_list": f"tensorarray{verb}v3" for verb in ("read", "write", "size", "gather", "scatter", "split")},
}

_FLOW = "30 switch 60 merge 70 loop_cond 80 next_iteration 90 exit 100 enter"
_ARITHMETIC = "0 add 1 subtract 2 multiply 3 divide 4 reversedivide 5 reversesubtract 6 maximum"
_ROUNDING_DIVISIONS = "19 truncatediv 20 floordiv 21 floormod 22 squaredsubtract"
# Releases disagree on number 5, which was less_equal before 11 was, so it is left unknown.
_COMPARISONS = """0 equals 1 greater 2 less 4 greater_equal 6 not_equals 7 boolean_and 8 boolean_or 9 boolean_xor
    11 less_equal"""
_CURRENT = {
    0: "1 sqrt 3 rsqrt",
    1: "0 abs 1 sign 3 neg 4 round 6 cube 7 oneminus 11 reciprocal 12 square 15 identity 17 ceil 18 floor",
    2: "1 isinf 2 isnan 3 isfinite 7 boolean_not",
    3: """22 cos 23 exp 24 log 26 sigmoid 27 sin 28 softplus 29 tanh 30 acos 31 asin 32 atan 33 hardtanh 34 softsign
        36 hardsigmoid 38 rectifiedtanh 39 sinh 40 cosh 41 tan 42 selu 43 swish 44 log1p 45 erf 46 acosh 47 asinh
        48 rint 49 logsigmoid 50 erfc 51 expm1 52 atanh 53 gelu 55 precise_gelu 57 mish""",
    5: "0 reduce_mean 2 reduce_norm1 3 reduce_norm2 4 reduce_norm_max 7 reduce_sqnorm",
    6: "0 reduce_sum 1 reduce_max 2 reduce_min 3 reduce_prod",
    7: "0 countNonZero",
    8: "0 any 1 all",
    9: "0 argmax 1 argmin",
    10: f"{_ARITHMETIC} 7 elu 13 minimum 18 fmod {_ROUNDING_DIVISIONS} 31 Pow 35 lrelu 39 relu 40 relu6",
    11: _COMPARISONS,
    14: """0 add 2 divide 3 multiply 4 Pow 5 reversesubtract 6 subtract 7 maximum 8 minimum 11 reversedivide 15 fmod
        17 truncatediv 18 floordiv 19 floormod 20 squaredsubtract""",
    15: _COMPARISONS,
    20: "4 lin_space",
    LOGIC: _FLOW,
}
_LEGACY = {
    0: """0 abs 1 ceil 2 cos 3 exp 4 floor 5 log 6 neg 8 round 10 sigmoid 11 sign 12 sin 13 softplus 14 sqrt 15 tanh
        16 acos 17 asin 18 atan 19 hardtanh 20 softsign 21 elu 27 identity 31 lrelu 33 relu 35 oneminus 49 cube
        51 hardsigmoid 61 rectifiedtanh 63 sinh 64 cosh 65 tan 67 selu 74 swish 76 rsqrt 77 log1p 78 erf 79 isinf
        80 isnan 81 isfinite 82 acosh 84 asinh 87 rint 88 logsigmoid 90 erfc 91 expm1 93 atanh 94 reciprocal 95 square
        96 relu6""",
    1: """0 reduce_mean 1 reduce_sum 3 reduce_max 4 reduce_min 5 reduce_norm1 6 reduce_norm2 7 reduce_norm_max
        8 reduce_prod 20 any 21 all 22 countNonZero 25 reduce_sqnorm""",
    2: "0 argmax 1 argmin",
    3: f"""{_ARITHMETIC} 7 less 8 greater 9 equals 10 less_equal 11 not_equals 12 minimum 16 greater_equal 18 fmod
        {_ROUNDING_DIVISIONS}""",
    5: f"""0 add 2 divide 3 equals 4 greater 5 less 6 multiply 7 Pow 8 reversesubtract 9 subtract 11 greater_equal
        12 less_equal 13 maximum 14 minimum 15 not_equals 18 reversedivide 60 fmod {_ROUNDING_DIVISIONS}""",
    LOGIC: _FLOW,
}


@cache
def numbered_ops(is_legacy: bool) -> dict[tuple[int, int], str]:
    """Names by OpType and number."""
    families = {family: text.split() for family, text in (_LEGACY if is_legacy else _CURRENT).items()}
    return {
        (family, int(number)): name
        for family, words in families.items()
        for number, name in zip(words[::2], words[1::2], strict=True)
    }


@cache
def _byte_table() -> list[int]:
    x, table = 0x544B2FBACAAF1684, []
    for _ in range(256):
        for _ in range(31):
            x ^= x >> 7
            x ^= (x << 11) & _MASK
            x ^= x >> 10
        table.append(x)
    return table


def name_hash(name: str) -> int:
    table, result = _byte_table(), 0xBB40E64DA205B064
    for byte in name.encode():
        for entry in (table[byte], table[0]):
            result = (result * 7664345821815920749 & _MASK) ^ entry
    return result - (result >> 63 << 64)
