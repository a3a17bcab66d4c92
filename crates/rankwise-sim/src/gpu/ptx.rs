//! The reduction kernel as PTX, which the driver compiles: so it needs no toolkit.
//!
//! A thread loads 16 bytes of every input, combines them as the CPU's kernels do, operation for operation, and
//! stores the result to every output. Its parameters are the number of threads and then all addresses.

use std::fmt::Write;

use rankwise_core::{DType, ReduceOp};

/// What a kernel is made for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub(super) dtype: DType,
    pub(super) op: ReduceOp,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// The bytes of a thread: 16, or one element where the buffers are not aligned to that.
    pub(super) width: usize,
}

macro_rules! emit {
    ($code:expr, $($text:tt)*) => { writeln!($code, $($text)*).expect("a string takes all") };
}

impl Shape {
    /// The type that the arithmetic is in.
    fn wide(&self) -> &'static str {
        match self.dtype {
            DType::I8 | DType::I32 => "s32",
            DType::U8 | DType::U32 => "u32",
            DType::I64 => "s64",
            DType::U64 => "u64",
            DType::F64 => "f64",
            _ => "f32",
        }
    }

    fn constant(&self, value: f64) -> String {
        if self.dtype == DType::F64 {
            format!("0d{:016x}", value.to_bits())
        } else {
            format!("0f{:08x}", (value as f32).to_bits())
        }
    }

    /// Loads or stores a thread's bytes, in the words from `%w{first}` on.
    fn access(&self, first: usize) -> (&'static str, String) {
        let words: Vec<_> = (first..first + self.width.div_ceil(4)).map(|word| format!("%w{word}")).collect();
        match self.width {
            16 => ("v4.b32", format!("{{{}}}", words.join(", "))),
            8 => ("v2.b32", format!("{{{}}}", words.join(", "))),
            bytes => (["u8", "u16", "", "b32"][bytes - 1], words.concat()),
        }
    }

    /// Puts the element at byte `at` of `input` into `to`.
    fn unpack(&self, code: &mut String, input: usize, at: usize, to: &str) {
        let (word, bit) = (4 * input + at / 4, at % 4 * 8);
        match self.dtype {
            DType::I8 | DType::U8 => emit!(code, "bfe.{} {to}, %w{word}, {bit}, 8;", self.wide()),
            DType::F16 => {
                emit!(code, "shr.u32 %t, %w{word}, {bit}; cvt.u16.u32 %h, %t; cvt.f32.f16 {to}, %h;")
            }
            DType::Bf16 => emit!(code, "shr.u32 %t, %w{word}, {bit}; shl.b32 {to}, %t, 16;"),
            _ if self.dtype.size() == 8 => emit!(code, "mov.b64 {to}, {{%w{word}, %w{}}};", word + 1),
            _ => emit!(code, "mov.b32 {to}, %w{word};"),
        }
    }

    /// Puts `%a` at byte `at` of the result, which is in the words after the inputs'.
    fn pack(&self, code: &mut String, at: usize) {
        let (word, bit) = (4 * self.inputs + at / 4, at % 4 * 8);
        match self.dtype {
            DType::F16 => emit!(code, "cvt.rn.f16.f32 %h, %a; cvt.u32.u16 %a, %h;"),
            DType::Bf16 => emit!(
                code,
                "bfe.u32 %t, %a, 16, 1; add.u32 %t, %t, %a; add.u32 %t, %t, 0x7fff; setp.nan.f32 %p, %a, %a; @%p or.b32 %t, %a, 0x400000; shr.u32 %a, %t, 16;"
            ),
            _ => {}
        }
        match self.dtype.size() {
            8 => emit!(code, "mov.b64 {{%w{word}, %w{}}}, %a;", word + 1),
            size if size == 4 || bit == 0 => emit!(code, "mov.b32 %w{word}, %a;"),
            size => emit!(code, "bfi.b32 %w{word}, %a, %w{word}, {bit}, {};", 8 * size),
        }
    }

    fn combine(&self, code: &mut String, at: usize) {
        let (wide, is_float, is_mean) = (self.wide(), self.dtype.is_float(), self.op == ReduceOp::Avg);
        let scale = if is_mean && self.dtype == DType::Bf16 {
            1.0 / self.inputs.next_power_of_two() as f64
        } else {
            1.0
        };
        for input in 0..self.inputs {
            let to = if input == 0 { "%a" } else { "%b" };
            self.unpack(code, input, at, to);
            (scale != 1.0).then(|| emit!(code, "mul.rn.f32 {to}, {to}, {};", self.constant(scale)));
            let (name, test) = if self.op == ReduceOp::Min { ("min", "lt") } else { ("max", "gt") };
            // An explicit rounding keeps the compiler from fusing two operations.
            match self.op {
                _ if input == 0 => {}
                ReduceOp::Sum | ReduceOp::Avg => {
                    emit!(code, "add{}.{wide} %a, %a, %b;", if is_float { ".rn" } else { "" })
                }
                ReduceOp::Prod => {
                    emit!(code, "mul.{}.{wide} %a, %a, %b;", if is_float { "rn" } else { "lo" })
                }
                _ if is_float => emit!(
                    code,
                    "setp.{test}.{wide} %p, %b, %a; setp.nan.or.{wide} %p, %a, %a, %p; selp.{wide} %a, %b, %a, %p;"
                ),
                _ => emit!(code, "{name}.{wide} %a, %a, %b;"),
            }
        }
        is_mean.then(|| emit!(code, "div.rn.{wide} %a, %a, {};", self.constant(scale * self.inputs as f64)));
        self.pack(code, at);
    }

    /// The module, whose one kernel is called `reduce`.
    pub(super) fn ptx(&self) -> String {
        let parameters: String =
            (0..self.inputs + self.outputs).map(|buffer| format!(", .param .u64 buffer{buffer}")).collect();
        let mut code = format!(
            ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry reduce(.param .u64 threads{parameters}) {{\n"
        );
        emit!(
            code,
            ".reg .b32 %w<{}>, %t, %u, %v; .reg .b16 %h; .reg .b{} %a, %b; .reg .b64 %at, %x; .reg .pred %p;",
            4 * self.inputs + 4,
            &self.wide()[1..]
        );
        emit!(
            code,
            "mov.u32 %t, %ctaid.x; mov.u32 %u, %ntid.x; mov.u32 %v, %tid.x; cvt.u64.u32 %x, %v; mad.wide.u32 %at, %t, %u, %x;"
        );
        emit!(
            code,
            "ld.param.u64 %x, [threads]; setp.ge.u64 %p, %at, %x; @%p ret; mul.lo.u64 %at, %at, {};",
            self.width
        );
        let address = |buffer| format!("ld.param.u64 %x, [buffer{buffer}]; add.u64 %x, %x, %at;");
        for input in 0..self.inputs {
            let (kind, words) = self.access(4 * input);
            emit!(code, "{} ld.global.{kind} {words}, [%x];", address(input));
        }
        (0..self.width).step_by(self.dtype.size()).for_each(|at| self.combine(&mut code, at));
        let (kind, words) = self.access(4 * self.inputs);
        (0..self.outputs).for_each(|output| {
            emit!(code, "{} st.global.{kind} [%x], {words};", address(self.inputs + output))
        });
        code + "ret;\n}\n\0"
    }
}
