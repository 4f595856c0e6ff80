//! The libraries by name: their files, and how to get them.

use std::fmt;

use serde::Serialize;

use crate::Vendor;
use crate::system::HERE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Component {
    Driver,
    Nvrtc,
    CublasLt,
    Cudnn,
    Cusolver,
    Cusparse,
    Hip,
    Hiprtc,
    Miopen,
}

impl Component {
    pub const ALL: [Self; 9] = [
        Self::Driver,
        Self::Nvrtc,
        Self::CublasLt,
        Self::Cudnn,
        Self::Cusolver,
        Self::Cusparse,
        Self::Hip,
        Self::Hiprtc,
        Self::Miopen,
    ];

    pub fn vendor(self) -> Vendor {
        match self {
            Self::Driver | Self::Nvrtc | Self::CublasLt | Self::Cudnn | Self::Cusolver | Self::Cusparse => {
                Vendor::Nvidia
            }
            Self::Hip | Self::Hiprtc | Self::Miopen => Vendor::Amd,
        }
    }

    /// `major` is that of CUDA or ROCm.
    pub(crate) fn file_name(self, major: u32) -> String {
        match self {
            Self::Driver => HERE.driver().to_owned(),
            Self::Nvrtc => HERE.library("nvrtc", major),
            Self::CublasLt => HERE.library("cublasLt", major),
            Self::Cudnn => HERE.library("cudnn", 9),
            Self::Cusolver => HERE.library("cusolver", major - 1),
            Self::Cusparse => HERE.library("cusparse", 12),
            Self::Hip => format!("libamdhip64.so.{major}"),
            Self::Hiprtc => format!("libhiprtc.so.{major}"),
            Self::Miopen => "libMIOpen.so.1".to_owned(),
        }
    }

    /// What follows `nvidia-` in its pip package's name, where it has one.
    pub(crate) fn package(self) -> Option<&'static str> {
        match self {
            Self::Nvrtc => Some("cuda-nvrtc"),
            Self::CublasLt => Some("cublas"),
            Self::Cudnn => Some("cudnn"),
            Self::Cusolver => Some("cusolver"),
            Self::Cusparse => Some("cusparse"),
            Self::Driver | Self::Hip | Self::Hiprtc | Self::Miopen => None,
        }
    }

    /// What the user can do about this library's absence.
    pub(crate) fn remedy(self, major: u32) -> String {
        let requirement = match (self, self.package()) {
            (Self::Driver, _) => {
                return "install NVIDIA's driver 525 or newer, which needs a Maxwell card or later (for an AMD GPU, ROCm 6 \
                        or 7), or use the CPU"
                    .to_owned();
            }
            (_, None) => return "install ROCm 6 or 7, or set FLAGS_rocm_dir to its folder".to_owned(),
            (_, Some(package)) if self == Self::Cudnn || major == 12 => format!("nvidia-{package}-cu{major}"),
            (Self::Cusolver | Self::Cusparse, Some(package)) => format!("'nvidia-{package}==12.*'"),
            (_, Some(package)) => format!("'nvidia-{package}=={major}.*'"),
        };
        let flag = if self == Self::Cudnn { "cudnn" } else { "cuda" };
        format!("run `pip install {requirement}` or set FLAGS_{flag}_dir to its folder")
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Driver => "the NVIDIA driver",
            Self::Nvrtc => "NVRTC",
            Self::CublasLt => "cuBLASLt",
            Self::Cudnn => "cuDNN",
            Self::Cusolver => "cuSOLVER",
            Self::Cusparse => "cuSPARSE",
            Self::Hip => "HIP",
            Self::Hiprtc => "hipRTC",
            Self::Miopen => "MIOpen",
        })
    }
}
