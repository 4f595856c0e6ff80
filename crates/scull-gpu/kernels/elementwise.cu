// One elementwise operator on operands of any type and layout. FUNCTION is an expression in a, b and c.

KERNEL(THREADS, 1) elementwise(const Args p) {
    int rest = blockIdx.x * THREADS + threadIdx.x;
    const bool live = rest < p.items;
    i64 to = 0, from[3] = {};
    UNROLLED for (int axis = RANK - 1; axis >= 0; axis--) {
        const i64 at = p.shape[axis].take(rest);
        to += at * p.out_strides[axis];
        from[0] += at * p.a_strides[axis], from[1] += at * p.b_strides[axis], from[2] += at * p.c_strides[axis];
    }

    await_inputs();
    if (!live) return;
    const A a = convert<A>(p.a[from[0]]);
    const B b = convert<B>(p.b[from[1]]), c = convert<B>(p.c[from[2]]);
    const decltype(FUNCTION) result[1] = {FUNCTION};
    store(p.out + to, result);
}
