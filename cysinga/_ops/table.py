"""The elementwise operations, one row each: see `Row` for the notation.

The build reads the calls to `unary`, `binary` and `ternary` in this file, whose arguments must be
literals, and compiles a loop for each expression. `cysinga.tensor` exports the rows with a `doc`.
"""

from cysinga._ops.define import binary, ternary, unary

# fmt: off

# Arithmetic. Integers wrap on overflow, and give 0 when divided by 0.
add = binary("add", "a + b", "g", "g", rule="any", operator="add", doc="``a + b``.")
subtract = binary("subtract", "a - b", "g", "-g", rule="number", operator="sub", doc="``a - b``.")
multiply = binary("multiply", "a * b", "g * b", "g * a", rule="any", operator="mul",
                  doc="``a * b``, element by element.")
divide = binary("divide", "a / b", "g / b", "-g * (a / b) / b", operator="truediv",
                doc="``a / b``. Integers give float32.")
floor_divide = binary("floor_divide", "floor_divide(a, b)", "0", "0", rule="number",
                      integer="b == 0 ? 0 : b + 1 == 0 ? -a : a / b - (a % b != 0 && (a ^ b) < 0)",
                      operator="floordiv", doc="``a // b``, rounded down.")
truncated_divide = binary("truncated_divide", "trunc(a / b)", "0", "0", rule="number",
                          integer="b == 0 ? 0 : b + 1 == 0 ? -a : a / b")
remainder = binary("remainder", "floor_remainder(a, b)", "g", "-g * floor_divide(a, b)",
                   integer="b == 0 || b + 1 == 0 ? 0 : a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0)",
                   rule="number", operator="mod", doc="``a % b``, which has the sign of `b`.")
power = binary("power", "pow(a, b)", "b == 0 ? 0 : g * b * pow(a, b - 1)",
               "a == 0 && b >= 0 ? 0 : g * y * log(a)", rule="number", integer="integer_pow(a, b)",
               fast=("(a > 0) & (a < INFINITY) & (fabs(b) < INFINITY)", "positive_pow(a, b)"))
cube = unary("cube", "a * a * a", "g * 3 * a * a", rule="number")
negative = unary("negative", "-a", "-g", rule="number", operator="neg", doc="``-x``.")
positive = unary("positive", "a", "g", rule="number", operator="pos")
abs = unary("abs", "fabs(a)", "a > 0 ? g : a < 0 ? -g : 0", rule="any", integer="a < 0 ? -a : a",
            operator="abs", doc="The absolute value.")
sign = unary("sign", "a != a ? a : (T)((a > 0) - (a < 0))", "0", rule="number", doc="-1, 0 or 1.")
copysign = binary("copysign", "copysign(a, b)", "a == 0 ? 0 : (a < 0) == (y < 0) ? g : -g", "0",
                  doc="The size of `a` with the sign of `b`.")
square = unary("square", "a * a", "g * 2 * a", rule="any", doc="``x * x``.")
sqrt = unary("sqrt", "sqrt(a)", "g / (2 * y)", doc="The square root.")
rsqrt = unary("rsqrt", "1 / sqrt(a)", "g * y * y * y / -2", doc="``1 / sqrt(x)``.")
reciprocal = unary("reciprocal", "1 / a", "-g * y * y", doc="``1 / x``. Integers give float32.")
# The root of a sum of squares. Like abs, it has the gradient 0 at 0.
length = unary("length", "sqrt(a)", "y == 0 ? 0 : g / (2 * y)")

maximum = binary("maximum", "a > b || a != a ? a : b", "a == b ? g / 2 : a < b ? 0 : g",
                 "a == b ? g / 2 : a > b ? 0 : g", rule="any",
                 doc="The larger of each pair, or NaN if either is. A tie shares the gradient.")
minimum = binary("minimum", "a < b || a != a ? a : b", "a == b ? g / 2 : a > b ? 0 : g",
                 "a == b ? g / 2 : a < b ? 0 : g", rule="any",
                 doc="The smaller of each pair, or NaN if either is. A tie shares the gradient.")
clamp = ternary("clamp", "b != b || c != c ? b + c : (a < b ? b : a) > c ? c : a < b ? b : a",
                "a >= b && a <= c ? g : 0", "a < b && b <= c ? g : 0", "a > c || b > c ? g : 0",
                rule="any")
choose = ternary("choose", "a != 0 ? b : c", "0", "a != 0 ? g : 0", "a != 0 ? 0 : g", rule="any")

floor = unary("floor", "floor(a)", "0", rule="any", integer="a", doc="Round down.")
ceil = unary("ceil", "ceil(a)", "0", rule="any", integer="a", doc="Round up.")
trunc = unary("trunc", "trunc(a)", "0", rule="any", integer="a", doc="Round toward zero.")
round = unary("round", "rint(a)", "0", rule="any", integer="a",
              doc="Round to the nearest integer, and halves to the even one.")

# Exponentials and logarithms.
exp = unary("exp", "exp(a)", "g * y", doc="``e ** x``.")
expm1 = unary("expm1", "expm1(a)", "g * exp(a)", doc="``exp(x) - 1``, accurate near 0.")
log = unary("log", "log(a)", "g / a", doc="The natural logarithm.")
log1p = unary("log1p", "log1p(a)", "g / (1 + a)", doc="``log(1 + x)``, accurate near 0.")
log2 = unary("log2", "log2(a)", "g / (a * (T)0.6931471805599453)",
             fast=("1", "log((double)a) * 1.4426950408889634"), doc="The logarithm to base 2.")
log10 = unary("log10", "log10(a)", "g / (a * (T)2.302585092994046)",
              fast=("1", "log((double)a) * 0.4342944819032518"), doc="The logarithm to base 10.")
logaddexp = binary("logaddexp", "(a > b ? a : b) + log1p(exp(a == b ? 0 : -fabs(a - b)))",
                   "g * sigmoid(a == b ? 0 : a - b)", "g * sigmoid(a == b ? 0 : b - a)",
                   doc="``log(exp(a) + exp(b))``, without overflow.")
erf = unary("erf", "erf(a)", "g * (T)1.1283791670955126 * exp(-a * a)", doc="The error function.")

# Trigonometry.
sin = unary("sin", "sin(a)", "g * cos(a)", fast=("fabs(a) < 1e6f", "near_sin(a)"), doc="The sine.")
cos = unary("cos", "cos(a)", "-g * sin(a)", fast=("fabs(a) < 1e6f", "near_cos(a)"),
            doc="The cosine.")
tan = unary("tan", "tan(a)", "g * (1 + y * y)",
            fast=("fabs(a) < 1e6f", "near_sin(a) / near_cos(a)"), doc="The tangent.")
arcsin = unary("arcsin", "asin(a)", "g / sqrt((1 - a) * (1 + a))", doc="The inverse sine.")
arccos = unary("arccos", "acos(a)", "-g / sqrt((1 - a) * (1 + a))", doc="The inverse cosine.")
arctan = unary("arctan", "atan(a)", "g / (1 + a * a)", doc="The inverse tangent.")
arctan2 = binary("arctan2", "atan2(a, b)", "b == 0 ? 0 : g * (b / hypot(a, b)) / hypot(a, b)",
                 "a == 0 ? 0 : -g * (a / hypot(a, b)) / hypot(a, b)",
                 doc="The angle of the point ``(b, a)``.")
hypot = binary("hypot", "hypot(a, b)", "y == 0 ? 0 : g * (a / y)", "y == 0 ? 0 : g * (b / y)",
               doc="``sqrt(a * a + b * b)``, without overflow.")
sinh = unary("sinh", "sinh(a)", "g * cosh(a)", doc="The hyperbolic sine.")
cosh = unary("cosh", "cosh(a)", "g * sinh(a)", doc="The hyperbolic cosine.")
tanh = unary("tanh", "tanh(a)", "g * (1 - y * y)", doc="The hyperbolic tangent.")
arcsinh = unary("arcsinh", "asinh(a)", "g / hypot(a, (T)1)", doc="The inverse of `sinh`.")
arccosh = unary("arccosh", "acosh(a)", "g / (sqrt(a - 1) * sqrt(a + 1))",
                doc="The inverse of `cosh`.")
arctanh = unary("arctanh", "atanh(a)", "g / ((1 - a) * (1 + a))", doc="The inverse of `tanh`.")

# Activations.
relu = unary("relu", "a <= 0 ? 0 : a", "y <= 0 ? 0 : g", rule="number", doc="``max(x, 0)``.")
sigmoid = unary("sigmoid", "sigmoid(a)", "g * y * (1 - y)", doc="``1 / (1 + exp(-x))``.")
softplus = unary("softplus", "(a > 0 ? a : 0) + log1p(exp(-fabs(a)))", "g * sigmoid(a)",
                 doc="``log(1 + exp(x))``, without overflow.")
log_sigmoid = unary("log_sigmoid", "(a < 0 ? a : 0) - log1p(exp(-fabs(a)))", "g * sigmoid(-a)")
softsign = unary("softsign", "a / (1 + fabs(a))", "g / ((1 + fabs(a)) * (1 + fabs(a)))")
leaky_relu = binary("leaky_relu", "a > 0 ? a : a * b", "a > 0 ? g : g * b", "a > 0 ? 0 : g * a")
elu = binary("elu", "a > 0 ? a : b * expm1(a)", "a > 0 ? g : g * b * exp(a)",
             "a > 0 ? 0 : g * expm1(a)")
selu = unary("selu", "a > 0 ? (T)1.0507009873554805 * a : (T)1.7580993408473766 * expm1(a)",
             "g * (a > 0 ? (T)1.0507009873554805 : (T)1.7580993408473766 * exp(a))")
silu = unary("silu", "a * sigmoid(a)", "g * sigmoid(a) * (1 + a * (1 - sigmoid(a)))")
mish = unary("mish", "a * tanh(log1p(exp(a)))",
             "g * (tanh(log1p(exp(a)))"
             " + a * sigmoid(a) * (1 - tanh(log1p(exp(a))) * tanh(log1p(exp(a)))))")
gelu = unary("gelu", "a * normcdf(a)",
             "g * (normcdf(a) + a * (T)0.3989422804014327 * falling_exp(a * a * (T)-0.5))")
# (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits for negative u.
gelu_tanh = unary("gelu_tanh",
                  "a * sigmoid(a * ((T)1.5957691216057308 + (T)0.07135481627260025 * a * a))",
                  "g * sigmoid(a * ((T)1.5957691216057308 + (T)0.07135481627260025 * a * a))"
                  " * (1 + a * ((T)1.5957691216057308 + (T)0.21406444881780073 * a * a)"
                  " * (1 - sigmoid(a * ((T)1.5957691216057308 + (T)0.07135481627260025 * a * a))))")
# Unlike clamp, it has no gradient at the bounds themselves.
hardtanh = ternary("hardtanh", "a < b ? b : a > c ? c : a", "a <= b || a >= c ? 0 : g",
                   "a < b ? g : 0", "a >= b && a > c ? g : 0")
hardsigmoid = unary("hardsigmoid", "a <= -3 ? 0 : a >= 3 ? 1 : (a + 3) / 6",
                    "a > -3 && a < 3 ? g / 6 : 0")
hardswish = unary("hardswish", "a <= -3 ? 0 : a >= 3 ? a : a * (a + 3) / 6",
                  "a <= -3 ? 0 : a >= 3 ? g : g * (a / 3 + (T)0.5)")
# b is uniform in [0, 1), and c the chance of dropping.
drop = ternary("drop", "b < c ? 0 : a / (1 - c)", "b < c ? 0 : g / (1 - c)", "0", "0")

# Parts of layers and losses.
multiply_add = ternary("multiply_add", "a * b + c", "g * b", "g * a", "g")
# Of a difference a, turning from square to linear at b.
huber = binary("huber", "fabs(a) < b ? a * a / 2 : b * (fabs(a) - b / 2)",
               "g * (a < -b ? -b : a > b ? b : a)", "fabs(a) < b ? 0 : g * (fabs(a) - b)")
# Binary cross-entropy of the logit a and the target b, whose positive part has the weight c.
logistic_loss = ternary("logistic_loss",
                        "(1 - b + b * c) * log1p(exp(-fabs(a))) + a * (a > 0 ? 1 - b : -b * c)",
                        "g * ((1 - b) * sigmoid(a) - b * c * sigmoid(-a))",
                        "g * ((c - 1) * log1p(exp(-fabs(a))) - a * (a > 0 ? 1 : c))",
                        "g * b * (log1p(exp(-fabs(a))) - (a > 0 ? 0 : a))")
# Of the probability a and the target b. As in PyTorch, it and its gradient stay finite at 0 and 1.
log_loss = binary("log_loss",
                  "(b - 1) * (a == 1 ? -100 : log1p(-a)) - b * (log(a) < -100 ? -100 : log(a))",
                  "g * (a - b) / (a * (1 - a) < (T)1e-12 ? (T)1e-12 : a * (1 - a))",
                  "g * ((a == 1 ? -100 : log1p(-a)) - (log(a) < -100 ? -100 : log(a)))")
# A term of the Kullback-Leibler divergence, of the logarithm a from b, or from exp(b).
divergence = binary("divergence", "b == 0 ? 0 : b * (log(b) - a)", "-g * b",
                    "b == 0 ? 0 : g * (log(b) + 1 - a)")
log_divergence = binary("log_divergence", "exp(b) == 0 ? 0 : exp(b) * (b - a)", "-g * exp(b)",
                        "exp(b) == 0 ? 0 : g * exp(b) * (b + 1 - a)")

# Comparisons and tests.
equal = binary("equal", "a == b", rule="compare", operator="eq", doc="``a == b``.")
not_equal = binary("not_equal", "a != b", rule="compare", operator="ne", doc="``a != b``.")
less = binary("less", "a < b", rule="compare", operator="lt", doc="``a < b``.")
less_equal = binary("less_equal", "a <= b", rule="compare", operator="le", doc="``a <= b``.")
greater = binary("greater", "a > b", rule="compare", operator="gt", doc="``a > b``.")
greater_equal = binary("greater_equal", "a >= b", rule="compare", operator="ge", doc="``a >= b``.")
isnan = unary("isnan", "a != a", rule="compare", doc="Whether each element is NaN.")
isinf = unary("isinf", "fabs(a) == (T)INFINITY", rule="compare", integer="0",
              doc="Whether each element is infinite.")
isfinite = unary("isfinite", "fabs(a) < (T)INFINITY", rule="compare", integer="1",
                 doc="Whether each element is neither infinite nor NaN.")

# Logic and bits.
logical_and = binary("logical_and", "a & b", rule="logical", doc="Whether both are non-zero.")
logical_or = binary("logical_or", "a | b", rule="logical", doc="Whether either is non-zero.")
logical_xor = binary("logical_xor", "a ^ b", rule="logical", doc="Whether just one is non-zero.")
logical_not = unary("logical_not", "!a", rule="logical", doc="Whether each element is zero.")
bitwise_and = binary("bitwise_and", "a & b", rule="bits", operator="and", doc="``a & b``.")
bitwise_or = binary("bitwise_or", "a | b", rule="bits", operator="or", doc="``a | b``.")
bitwise_xor = binary("bitwise_xor", "a ^ b", rule="bits", operator="xor", doc="``a ^ b``.")
invert = unary("invert", "IS_BOOL ? !a : ~a", rule="bits", operator="invert", doc="``~x``.")
left_shift = binary("left_shift", "(uint64_t)b < 8 * sizeof(T) ? (uint64_t)a << b : 0",
                    rule="integer", operator="lshift", doc="``a << b``.")
right_shift = binary("right_shift", "(uint64_t)b < 8 * sizeof(T) ? a >> b : -(a < 0)",
                     rule="integer", operator="rshift", doc="``a >> b``.")

# fmt: on
