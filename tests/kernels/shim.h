// What a generated kernel needs of CUDA, for g++. Each thread of a block is a fibre.
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) \
  extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cbrt) UNARY(ceil)
UNARY(cos) UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs)
UNARY(floor) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(rint) UNARY(sin) UNARY(sinh)
UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(copysign) BINARY(hypot) BINARY(pow)

#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)

// The only instructions are conversions from x to y, so their types tell which is meant.
inline void convert(unsigned short x, float& y) { y = __builtin_bit_cast(_Float16, x); }
template <class T> void convert(T x, unsigned short& y) {
  y = __builtin_bit_cast(unsigned short, (_Float16)x);
}
#define asm(...) convert(x, y)

struct Pair { unsigned x, y; };
static Pair gridDim, blockDim, blockIdx, threadIdx;

static struct { ucontext_t context; char stack[16384]; } fibres[1024];
static ucontext_t scheduler;
static unsigned running, finished;
static void (*thread_body)();
static void** arguments;

inline void __syncthreads() { swapcontext(&fibres[running].context, &scheduler); }
static void fibre_body() { thread_body(), ++finished; }

// Takes the threads from barrier to barrier. False if only some of them reach one.
static bool run_block(bool has_barriers, bool backwards) {
  const unsigned count = blockDim.x * blockDim.y;
  for (unsigned i = 0; has_barriers && i < count; ++i) {
    ucontext_t& context = fibres[i].context;
    getcontext(&context);
    context.uc_stack = {fibres[i].stack, 0, sizeof fibres[i].stack};
    context.uc_link = &scheduler;
    makecontext(&context, fibre_body, 0);
  }
  for (finished = 0; !finished;) {
    for (unsigned i = 0; i < count; ++i) {
      running = backwards ? count - 1 - i : i;
      threadIdx = {running % blockDim.x, running / blockDim.x};
      has_barriers ? (void)swapcontext(&scheduler, &fibres[running].context) : fibre_body();
    }
  }
  return finished == count;
}

// As the driver does, it takes each parameter's bytes from an address.
template <unsigned... I> struct Indices {};
template <class... Parameters, unsigned... I>
void call(void (*kernel)(Parameters...), Indices<I...>) { kernel(*(Parameters*)arguments[I]...); }
template <class... Parameters> void call(void (*kernel)(Parameters...)) {
  call(kernel, Indices<__integer_pack(sizeof...(Parameters))...>());
}

#define LAUNCHER(kernel) \
  extern "C" bool launch(unsigned* sizes, void** addresses, bool has_barriers, bool backwards) { \
    gridDim = {sizes[0], sizes[1]}, blockDim = {sizes[2], sizes[3]}, arguments = addresses; \
    thread_body = [] { call(kernel); }; \
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) \
      for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) \
        if (!run_block(has_barriers, backwards)) return false; \
    return true; \
  }
