//! The classes of GPU, by name.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A class of GPUs on which the same kernels are fast. See [`DeviceOptions::policy`](crate::DeviceOptions::policy).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AdapterClass {
    /// NVIDIA's GPUs.
    Nvidia,
    /// AMD's discrete and integrated GPUs.
    Amd,
    /// Intel's discrete and integrated GPUs.
    Intel,
    /// Apple's own GPUs.
    Apple,
    /// Whatever a browser offers.
    Browser,
    /// Any other GPU.
    Other,
    /// Mesa's driver that runs shaders on the CPU.
    Lavapipe,
}

impl AdapterClass {
    const NAMES: [(Self, &str); 7] = [
        (Self::Nvidia, "nvidia"),
        (Self::Amd, "amd"),
        (Self::Intel, "intel"),
        (Self::Apple, "apple"),
        (Self::Browser, "browser"),
        (Self::Other, "other"),
        (Self::Lavapipe, "lavapipe"),
    ];
}

/// Its name in lower case.
impl fmt::Display for AdapterClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES.iter().find(|(class, _)| class == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for AdapterClass {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        let Some(&(class, _)) = known else {
            let names = Self::NAMES.map(|(_, name)| name).join(", ");
            return Err(Error::invalid("GPU class", format!("{text:?} is not one of {names}")));
        };
        Ok(class)
    }
}
