"""A formula as CUDA C++. It includes no header, and has no text but the table's.

A row belongs to the `blockDim.x` threads that share a `threadIdx.y`. They go over it once for each
reduction that needs another's result, and compute anew what they need on the way.
"""

from collections.abc import Iterable, Iterator

from oarlock.graph.kernels.cuda.table import C_TYPES, EXPRESSIONS, STARTS
from oarlock.graph.kernels.dtypes import KINDS, DType, is_narrow
from oarlock.graph.kernels.formula import Formula, Load, Number, Step

THREADS = 256  # in a block
OPTIONS = ("--fmad=false",)  # a fused multiply-add would round once where NumPy rounds twice

PRELUDE = """\
__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }
__device__ inline unsigned long long wrapping(unsigned long long x) { return x; }

__device__ inline float from_float16(unsigned short x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}
__device__ inline unsigned short to_float16(float x) {
  unsigned short y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}
__device__ inline unsigned short to_float16(double x) {
  unsigned short y;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x));
  return y;
}
template <class T> __device__ float as_float16(T x) { return from_float16(to_float16(x)); }

__device__ inline float from_bfloat16(unsigned short x) {
  return __uint_as_float((unsigned)x << 16);
}
__device__ inline unsigned short to_bfloat16(float x) {  // to the nearest, and a tie to the even
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
__device__ inline float as_bfloat16(float x) { return from_bfloat16(to_bfloat16(x)); }

template <class T> __device__ T* parts_of_row() {
  __shared__ T parts[THREADS];
  return parts + threadIdx.y * blockDim.x;
}
// Joins the parts that a row's threads hold, in a fixed tree. All of a block must call it.
template <class T, class Join> __device__ T across_row(T part, Join join) {
  T* parts = parts_of_row<T>();
  const unsigned own = threadIdx.x;
  parts[own] = part;
  __syncthreads();
  for (unsigned left = blockDim.x / 2; left > 0; left /= 2) {
    if (own < left) parts[own] = join(parts[own], parts[own + left]);
    __syncthreads();
  }
  const T whole = parts[0];
  __syncthreads();
  return whole;
}
""".replace("THREADS", str(THREADS))

_PLACE = """\
long long row = (long long)blockIdx.x * blockDim.y + threadIdx.y;
long long first = (long long)blockIdx.y * blockDim.x + threadIdx.x;
const long long step = (long long)gridDim.y * blockDim.x;
if (row >= rows) row = 0, first = columns;  // a spare thread only keeps the barriers"""


def kernel_source(formula: Formula, name: str) -> str:
    """The function that follows the PRELUDE."""
    writer = _Writer(formula)
    parameters = ",\n".join(_indented(_indented(writer.parameters())))
    body = "\n".join(_indented(writer.body()))
    return f'extern "C" __global__ void {name}(\n{parameters}) {{\n{body}\n}}\n'


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _computed(dtype: DType) -> str:
    return C_TYPES[dtype.name].computed


def _rounded(text: str, dtype: DType) -> str:
    return f"as_{dtype.name}({text})" if is_narrow(dtype) else text


def _converted(text: str, old: DType, new: DType) -> str:
    if old == new:
        return text
    is_direct = (old.name, new.name) == ("float64", "float16")  # as in NumPy, not through float
    return _rounded(text if is_direct else f"({_computed(new)}){text}", new)


def _expression(step: Step, *operands: str) -> str:
    taken = step.call.takes[-1]
    text = EXPRESSIONS[step.call.function, KINDS[taken.name]]
    return text.format(*operands, f="f" if _computed(taken) == "float" else "")


class _Writer:
    def __init__(self, formula: Formula) -> None:
        self._formula, self._values, self._steps = formula, formula.values, formula.steps
        self._last_axis = formula.ndim - 1
        self._varying, self._depths = formula.varying, formula.depths

    def parameters(self) -> Iterator[str]:
        """In the order in which a Kernel passes them."""
        inner = (f"size{axis}" for axis in range(1, self._last_axis))
        yield ", ".join(f"long long {name}" for name in ("rows", "columns", *inner))
        for i, load in self._formula.loads.items():
            if axes := [axis for axis in load.axes if axis is not None]:
                yield ", ".join(f"long long stride{i}_{axis}" for axis in axes)
        for i, value in enumerate(self._values):
            if isinstance(value, Load):
                yield f"const {C_TYPES[value.dtype.name].stored}* in{i}"
            elif isinstance(value, Number):
                yield f"{_computed(value.dtype)} v{i}"
        for i in self._formula.results:
            yield f"{C_TYPES[self._values[i].dtype.name].stored}* out{i}"

    def body(self) -> Iterator[str]:
        yield from _PLACE.split("\n")
        yield from self._find_rows()
        for depth in range(max(self._depths) + 1):
            here = [i for i, own in enumerate(self._depths) if own == depth]
            for i in (i for i in here if i not in self._varying):
                yield from self._define(i)
                if i in self._formula.results:
                    yield f"if (first == 0) {self._store(i, 'row')}"
            yield from self._pass(depth)

    def _find_rows(self) -> Iterator[str]:
        """Move each input's pointer to this thread's row."""
        loads, rest = self._formula.loads, "row"
        for axis in reversed(range(self._last_axis)):
            if any(axis in load.axes for load in loads.values()):
                yield f"const long long at{axis} = {rest}{f' % size{axis}' if axis else ''};"
            rest += f" / size{axis}"
        for i, load in loads.items():
            if axes := [axis for axis in load.axes if axis not in (None, self._last_axis)]:
                yield f"in{i} += {' + '.join(f'at{axis} * stride{i}_{axis}' for axis in axes)};"

    def _pass(self, depth: int) -> Iterator[str]:
        """Store what is known by now, and gather the next reductions. All loads come first."""
        steps, depths = self._steps, self._depths
        stored = [i for i in self._formula.results if i in self._varying and depths[i] == depth]
        reduced = [i for i, step in steps.items() if step.call.reduces and depths[i] == depth + 1]
        needed = {*stored, *(steps[i].reads[0] for i in reduced)}
        for i in reversed(steps):
            needed.update(steps[i].reads if i in needed and i in self._varying else ())
        for i in reduced:
            yield f"{_computed(steps[i].dtype)} part{i} = {STARTS[steps[i].call.function]};"
        lines = [line for i in sorted(needed & self._varying) for line in self._define(i)]
        for i in reduced:
            lines.append(f"part{i} = {_expression(steps[i], f'part{i}', *self._operands(i))};")
        lines += [self._store(i, "row * columns + column") for i in stored]
        if lines:
            yield "for (long long column = first; column < columns; column += step) {"
            yield from _indented(lines)
            yield "}"

    def _operands(self, i: int) -> list[str]:
        pairs = zip(self._steps[i].reads, self._steps[i].call.takes, strict=True)
        return [_converted(f"v{read}", self._values[read].dtype, dtype) for read, dtype in pairs]

    def _define(self, i: int) -> Iterator[str]:
        value = self._values[i]
        if not isinstance(value, Load | Step):
            return
        c_type = _computed(value.dtype)
        if isinstance(value, Load):
            at = f"column * stride{i}_{self._last_axis}" if i in self._varying else "0"
            text = f"in{i}[{at}]"
            text = f"from_{value.dtype.name}({text})" if is_narrow(value.dtype) else text
        elif value.call.reduces:
            join = f"[]({c_type} a, {c_type} b) {{ return {_expression(value, 'a', 'b')}; }}"
            text = _rounded(f"across_row(part{i}, {join})", value.dtype)
        else:
            text = _rounded(_expression(value, *self._operands(i)), value.dtype)
        yield f"const {c_type} v{i} = {text};"

    def _store(self, i: int, at: str) -> str:
        dtype = self._values[i].dtype
        text = f"to_{dtype.name}(v{i})" if is_narrow(dtype) else f"v{i}"
        return f"out{i}[{at}] = {text};"
