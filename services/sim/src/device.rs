//! GPUs as their data sheets describe them.

/// The part of a PCIe link that copies of KV reach. GPUs share their way to the host's memory in pairs.
const HOST_COPY_SHARE: f64 = 0.4;
const MIB: f64 = (1 << 20) as f64;

/// The parts of a device's peaks that kernels reach.
#[derive(Clone, Copy, Debug)]
pub struct Efficiency {
    /// Of the bandwidth of its memory and of its interconnect.
    pub bandwidth: f64,
    /// Of its operations a second.
    pub arithmetic: f64,
}

impl Efficiency {
    /// The estimate for Tandem's kernels up to Ada, where `mma.sync` is the fastest instruction.
    pub const BEFORE_HOPPER: Self = Self { bandwidth: 0.8, arithmetic: 0.6 };
    /// The estimate for Hopper, as far as `mma.sync` alone reaches.
    pub const HOPPER: Self = Self { bandwidth: 0.8, arithmetic: 0.35 };
    /// The estimate for Blackwell, where `mma.sync` is taken to be as fast on each SM as on Hopper.
    pub const BLACKWELL: Self = Self { bandwidth: 0.8, arithmetic: 0.17 };

    /// The same share of every peak.
    pub fn uniform(share: f64) -> Self {
        Self { bandwidth: share, arithmetic: share }
    }
}

/// A data sheet, and how much of it is reached.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    /// For people.
    pub name: &'static str,
    /// Bytes, as `nvidia-smi` counts them.
    pub memory: f64,
    /// Bytes a second from its memory.
    pub bandwidth: f64,
    /// Dense bfloat16 operations a second.
    pub operations: f64,
    /// Bytes a second from the other devices of its machine. Data sheets give the sum of both directions.
    pub interconnect: f64,
    /// Bytes a second from the host over PCIe.
    pub host_link: f64,
    /// None of these is measured.
    pub efficiency: Efficiency,
}

impl Device {
    /// The bytes of KV that it copies from the host's memory in a second.
    pub const fn host_copy_rate(&self) -> f64 {
        HOST_COPY_SHARE * self.host_link
    }
}

#[allow(missing_docs, reason = "each has its name")]
impl Device {
    pub const A100: Self = Self {
        name: "A100 SXM",
        memory: 81_920.0 * MIB,
        bandwidth: 2039e9,
        operations: 312e12,
        interconnect: 300e9,
        host_link: 32e9,
        efficiency: Efficiency::BEFORE_HOPPER,
    };
    pub const L40S: Self = Self {
        name: "L40S",
        memory: 46_068.0 * MIB,
        bandwidth: 864e9,
        operations: 362e12,
        interconnect: 32e9,
        host_link: 32e9,
        efficiency: Efficiency::BEFORE_HOPPER,
    };
    pub const H100: Self = Self {
        name: "H100 SXM",
        memory: 81_559.0 * MIB,
        bandwidth: 3350e9,
        operations: 989e12,
        interconnect: 450e9,
        host_link: 64e9,
        efficiency: Efficiency::HOPPER,
    };
    pub const H200: Self =
        Self { name: "H200 SXM", memory: 143_771.0 * MIB, bandwidth: 4800e9, ..Self::H100 };
    pub const B200: Self = Self {
        name: "B200",
        memory: 183_359.0 * MIB,
        bandwidth: 7700e9,
        operations: 2250e12,
        interconnect: 900e9,
        host_link: 64e9,
        efficiency: Efficiency::BLACKWELL,
    };
}
