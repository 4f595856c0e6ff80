//! One launch, for any shape: which kernel, the generated lines before it, and its arguments.
//!
//! All that the two sides must agree on is declared here once, and the kernel's side is generated: the `Args` structure, the
//! switches, the threads and the layout of shared memory. A kernel that names what was not declared does not compile.

use std::fmt::{Debug, Display, Write};

use scull_device::Element;
use scull_ir::DType;

use super::{Address, SharedMemory, Size};

const PRELUDE: &str = concat!(
    include_str!("../../kernels/intrinsics.cuh"),
    include_str!("../../kernels/hip.cuh"),
    include_str!("../../kernels/portable.cuh"),
    include_str!("../../kernels/common.cuh"),
    include_str!("../../kernels/math.cuh")
);

macro_rules! templates {
    ($($variant:ident = $name:literal $(after $($header:literal)+)?,)*) => {
        /// A file in `kernels/`, which defines the kernel of the same name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Template {
            $($variant,)*
        }

        impl Template {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            fn text(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!(
                        $($(include_str!(concat!("../../kernels/", $header)),)+)?
                        include_str!(concat!("../../kernels/", $name, ".cu"))
                    ),)*
                }
            }
        }
    };
}

templates! {
    Accumulate = "accumulate",
    AttentionEfficient = "attention_efficient" after "attention.cuh",
    AttentionFlash = "attention_flash" after "attention.cuh",
    AttentionWarpgroup = "attention_warpgroup" after "attention.cuh",
    BlocksGemv = "blocks_gemv" after "blocks.cuh",
    BlocksUnpack = "blocks_unpack" after "blocks.cuh",
    Cells = "cells",
    Cholesky = "cholesky",
    Copy = "copy",
    CropResize = "crop_resize",
    Depthwise = "depthwise",
    Elementwise = "elementwise",
    F16x3Weights = "f16x3_weights",
    Fourier = "fourier",
    Gather = "gather",
    Gemm = "gemm" after "product.cuh" "f16x3.cuh",
    GemmPersistent = "gemm_persistent" after "product.cuh" "f16x3.cuh",
    Gemv = "gemv",
    Map = "map",
    Merge = "merge" after "order.cuh",
    MergePairs = "merge_pairs" after "order.cuh",
    Nms = "nms",
    Noise = "noise",
    Normalize = "normalize",
    Pad = "pad",
    Pool = "pool",
    Recurrent = "recurrent",
    Reduce = "reduce",
    RegionPool = "region_pool",
    Resize = "resize",
    Scatter = "scatter",
    Sequence = "sequence",
    SoftmaxPeak = "softmax_peak",
    Solve = "solve",
    Solved = "solved",
    Sort = "sort" after "order.cuh",
    Sparse = "sparse",
    Stem = "stem",
    Viterbi = "viterbi",
}

/// What gets compiled. Launches with equal sources share one kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub template: Template,
    pub threads: i64,
    /// Whether the step's numbers pass through sixteen bits anyway, so that approximate instructions will do.
    pub fast_math: bool,
    pub generated: String,
}

impl Source {
    /// Whether its blocks may be launched in clusters.
    pub fn forms_clusters(&self) -> bool {
        matches!(self.template, Template::Gemm | Template::GemmPersistent | Template::Recurrent)
    }

    /// Without the prelude. The time to compile goes with it.
    pub fn own_length(&self) -> usize {
        self.generated.len() + self.template.text().len()
    }

    pub fn text(&self) -> String {
        use Template::{AttentionFlash, AttentionWarpgroup, Gemm, GemmPersistent, Recurrent, Stem};
        let Self { template, fast_math, generated, .. } = self;
        let is_tiled =
            matches!(template, AttentionFlash | AttentionWarpgroup | Gemm | GemmPersistent | Recurrent | Stem);
        format!(
            "#define FAST_MATH {fast_math}\n#define TILED {is_tiled}\n{}{PRELUDE}\n{generated}\n{}",
            super::fault::DECLARATION,
            template.text()
        )
    }
}

/// A tensor of up to five axes for TMA, innermost axis first, copied in rows of 128 bytes.
#[derive(Clone, Debug)]
pub struct Mapped {
    pub element: Element,
    pub address: Address,
    pub shape: Vec<Size>,
    /// In elements, for all axes but the innermost.
    pub strides: Vec<Size>,
    /// What one copy takes along those axes. For windows, the first is a number of pixels.
    pub rows: [u32; 4],
    /// For the windows of a convolution: the lower corner, the upper corner and the strides, each as x and y.
    pub windows: Option<[[i32; 2]; 3]>,
}

#[derive(Clone, Debug)]
pub enum Argument {
    Pointer(Address),
    /// The caller's counters, which are zero between kernels.
    Counters,
    /// Where a kernel reports bad data to the host.
    Fault,
    /// The index of a task in its plan, which becomes its number in that report.
    Task(usize),
    /// Not zero if the kernel may run beside the one before it, given that this is the task before it.
    Overlap(Size),
    Int(Size),
    Long(Size),
    Divisor(Size),
    Float(f32),
    Double(f64),
    Map(Box<Mapped>),
}

/// Each field's offset in an `Args` structure, and then its size.
pub fn lay_out(arguments: &[Argument]) -> (Vec<usize>, usize) {
    let (mut end, mut alignment) = (0usize, 4);
    let place = |argument: &Argument| {
        let (size, step) = argument.size_and_alignment();
        let offset = end.next_multiple_of(step);
        (end, alignment) = (offset + size, alignment.max(step));
        offset
    };
    let offsets = arguments.iter().map(place).collect();
    (offsets, end.next_multiple_of(alignment))
}

/// An `Args` structure with the fields filled in that are the same for every shape and caller.
pub struct Prepared {
    pub bytes: Vec<u8>,
    /// The others, each with its offset.
    pub varying: Vec<(usize, Argument)>,
}

impl Argument {
    fn size_and_alignment(&self) -> (usize, usize) {
        match self {
            Self::Int(_) | Self::Overlap(_) | Self::Task(_) | Self::Float(_) => (4, 4),
            Self::Divisor(_) => (12, 4),
            Self::Pointer(_) | Self::Counters | Self::Fault | Self::Long(_) | Self::Double(_) => (8, 8),
            Self::Map(_) => (128, 64),
        }
    }

    /// The buffer that it points into.
    pub fn buffer(&self) -> Option<usize> {
        match self {
            Self::Pointer(address) => Some(address.buffer),
            Self::Map(mapped) => Some(mapped.address.buffer),
            _ => None,
        }
    }

    pub fn sizes_mut(&mut self) -> Vec<&mut Size> {
        match self {
            Self::Pointer(address) => vec![&mut address.offset],
            Self::Int(size) | Self::Overlap(size) | Self::Long(size) | Self::Divisor(size) => vec![size],
            Self::Map(mapped) => {
                mapped.shape.iter_mut().chain(&mut mapped.strides).chain([&mut mapped.address.offset]).collect()
            }
            Self::Counters | Self::Fault | Self::Task(_) | Self::Float(_) | Self::Double(_) => Vec::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Kernel {
    pub template: Template,
    definitions: String,
    fields: String,
    code: String,
    /// Where the three arguments of `prefetch_upcoming` start.
    upcoming: Option<usize>,
    pub arguments: Vec<Argument>,
    /// The buffers of its outputs.
    pub written: Vec<usize>,
    pub threads: i64,
    pub blocks: Size,
    shared_bytes: Size,
}

pub fn c_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::F64 => "double",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::I8 => "signed char",
        DType::I16 => "short",
        DType::I32 => "int",
        DType::I64 => "i64",
        DType::U8 => "unsigned char",
        DType::U16 => "unsigned short",
        DType::U32 => "unsigned",
        DType::U64 => "u64",
        DType::Bool => "bool",
    }
}

/// The type in which values stored as `dtype` are computed.
pub fn computed(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

impl Kernel {
    pub fn new(template: Template, threads: i64) -> Self {
        let (definitions, fields, code, upcoming, arguments, written) = Default::default();
        let (blocks, shared_bytes) = (Size::ONE, Size::ZERO);
        Self { template, definitions, fields, code, upcoming, arguments, written, threads, blocks, shared_bytes }
    }

    /// With enough blocks for one thread per item.
    pub fn for_items(template: Template, items: &Size) -> Self {
        const THREADS: i64 = 256;
        Self { blocks: items.divide_up(THREADS), ..Self::new(template, THREADS) }
    }

    /// Ends its description. Launches need only the arguments, and the text would be most of a plan's memory.
    pub fn take_source(&mut self, fast_math: bool) -> Source {
        self.define("THREADS", self.threads);
        let [definitions, fields, code] = [&mut self.definitions, &mut self.fields, &mut self.code].map(std::mem::take);
        let (_, bytes) = lay_out(&self.arguments);
        let generated =
            format!("{definitions}struct Args {{\n{fields}}};\nstatic_assert(sizeof(Args) == {bytes});\n{code}");
        Source { template: self.template, threads: self.threads, fast_math, generated }
    }

    /// Declares `Shared<name>` for each region. One whose offset depends on the shape is at the field `shared_<name>`.
    pub fn shared_memory(&mut self, memory: &SharedMemory) -> &mut Self {
        self.shared_bytes = memory.bytes();
        for region in &memory.regions {
            let (name, item_bytes, items) = (region.name, region.item_bytes, region.items.fixed().unwrap_or(0));
            let Some(offset) = region.offset.fixed() else {
                self.int(&format!("shared_{}", name.to_lowercase()), &region.offset);
                _ = writeln!(self.definitions, "struct Shared{name} : Items<{item_bytes}, {items}> {{}};");
                continue;
            };
            _ = writeln!(self.definitions, "struct Shared{name} : Region<{offset}, {item_bytes}, {items}> {{}};");
        }
        self
    }

    pub fn shared_bytes(&self) -> &Size {
        &self.shared_bytes
    }

    pub fn sizes_mut(&mut self) -> impl Iterator<Item = &mut Size> {
        [&mut self.blocks, &mut self.shared_bytes]
            .into_iter()
            .chain(self.arguments.iter_mut().flat_map(Argument::sizes_mut))
    }

    /// Makes `IS(name, Variant)` true for the chosen one, and false for the others.
    pub fn switch<T: Debug + PartialEq>(&mut self, name: &str, all: &[T], chosen: T) -> &mut Self {
        debug_assert!(all.contains(&chosen));
        for variant in all {
            self.define(&format!("{name}_IS_{variant:?}()"), u8::from(*variant == chosen));
        }
        self
    }

    /// Lets the kernel of this task report bad input, once.
    pub fn fault_report(&mut self, task: usize) -> &mut Self {
        if !self.arguments.iter().any(|argument| matches!(argument, Argument::Fault)) {
            self.field("fault", Argument::Fault).field("task", Argument::Task(task));
        }
        self
    }

    pub fn define(&mut self, name: &str, value: impl Display) -> &mut Self {
        _ = writeln!(self.definitions, "#define {name} {value}");
        self
    }

    pub fn define_type(&mut self, name: &str, dtype: DType) -> &mut Self {
        _ = writeln!(self.definitions, "typedef {} {name};", c_type(dtype));
        self
    }

    /// Adds code that may refer to `Args`.
    pub fn code(&mut self, code: &str) -> &mut Self {
        self.code.push_str(code);
        self
    }

    pub fn field(&mut self, name: &str, argument: Argument) -> &mut Self {
        self.declare(&argument, name, "const ");
        self.arguments.push(argument);
        self
    }

    /// An array, which must not be empty, of arguments of one kind.
    pub fn array(&mut self, name: &str, arguments: impl IntoIterator<Item = Argument>) -> &mut Self {
        let arguments: Vec<_> = arguments.into_iter().collect();
        self.declare(&arguments[0], &format!("{name}[{}]", arguments.len()), "const ");
        self.arguments.extend(arguments);
        self
    }

    pub fn input(&mut self, name: &str, address: &Address) -> &mut Self {
        self.field(name, Argument::Pointer(address.clone()))
    }

    pub fn output(&mut self, name: &str, address: &Address) -> &mut Self {
        let argument = Argument::Pointer(address.clone());
        self.declare(&argument, name, "");
        self.written.push(address.buffer);
        self.arguments.push(argument);
        self
    }

    pub fn int(&mut self, name: &str, size: impl Into<Size>) -> &mut Self {
        self.field(name, Argument::Int(size.into()))
    }

    pub fn ints(&mut self, name: &str, sizes: &[Size]) -> &mut Self {
        self.array(name, sizes.iter().cloned().map(Argument::Int))
    }

    pub fn divisor(&mut self, name: &str, size: impl Into<Size>) -> &mut Self {
        self.field(name, Argument::Divisor(size.into()))
    }

    pub fn divisors(&mut self, name: &str, sizes: &[Size]) -> &mut Self {
        self.array(name, sizes.iter().cloned().map(Argument::Divisor))
    }

    /// A field that is compiled in if it is fixed.
    pub fn baked(&mut self, name: &str, size: &Size) -> &mut Self {
        let Some(value) = size.fixed().and_then(|value| i32::try_from(value).ok()) else { return self.int(name, size) };
        _ = writeln!(self.fields, "    static constexpr int {name} = {value};");
        self
    }

    /// Adds the arguments of `prefetch_upcoming` in `common.cuh`, for no bytes of `any` until `set_upcoming`.
    pub fn prefetch_upcoming(&mut self, any: &Address) {
        self.upcoming = Some(self.arguments.len());
        self.input("upcoming", any).int("upcoming_bytes", 0).int("upcoming_share", 0);
    }

    pub fn can_prefetch(&self) -> bool {
        self.upcoming.is_some()
    }

    pub fn set_upcoming(&mut self, start: &Address, bytes: i64) {
        let Some(index) = self.upcoming else { return };
        let share = Size::Fixed(bytes).divide_up(&self.blocks).round_up(4096);
        let arguments =
            [Argument::Pointer(start.clone()), Argument::Int((bytes / 16 * 16).into()), Argument::Int(share)];
        self.arguments[index..][..3].clone_from_slice(&arguments);
    }

    /// The buffers that the arguments point into.
    pub fn buffers(&self) -> impl Iterator<Item = usize> {
        self.arguments.iter().filter_map(Argument::buffer)
    }

    fn declare(&mut self, argument: &Argument, name: &str, qualifier: &str) {
        let kind = match argument {
            Argument::Pointer(address) => &format!("{qualifier}{}*", c_type(address.dtype)),
            Argument::Counters => "unsigned*",
            Argument::Fault => "FaultRecord*",
            Argument::Int(_) | Argument::Overlap(_) | Argument::Task(_) => "int",
            Argument::Long(_) => "i64",
            Argument::Divisor(_) => "Divisor",
            Argument::Float(_) => "float",
            Argument::Double(_) => "double",
            Argument::Map(_) => "TensorMap",
        };
        _ = writeln!(self.fields, "    {kind} {name};");
    }
}
