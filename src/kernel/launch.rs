//! A call of a hand-written kernel, as plain data. [`fast`](crate::tensor::fast) records these.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::{PackedAs, Slot};
use crate::DType;
use crate::layout::Layout;

pub type Name = Cow<'static, str>;

/// One hand-written kernel. Its name tells it from the others.
#[derive(Debug)]
pub struct HandWritten {
    pub name: &'static str,
    pub shader: &'static str,
    /// No index or divisor depends on data, so it can be built without naga's runtime checks.
    pub is_tiled: bool,
    pub on_cpu: Option<fn(Host)>,
}

impl PartialEq for HandWritten {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for HandWritten {}

impl Hash for HandWritten {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// All that a launch's shader depends on. It holds no sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Interface {
    pub family: &'static HandWritten,
    pub settings: Vec<(&'static str, Setting)>,
    pub bindings: Vec<Binding>,
    /// The name and the WGSL type of each scalar parameter.
    pub words: Vec<(Name, &'static str)>,
    pub on_tensor_cores: bool,
    /// Whether shaders may use the `f16` type.
    pub has_f16: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(untagged)]
pub enum Setting {
    Flag(bool),
    Number(usize),
    /// The name of a WGSL type.
    Type(&'static str),
    /// One of a template's alternatives.
    Choice(&'static str),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub name: Name,
    pub role: Role,
    pub dtype: DType,
    /// The elements in one item of the shader's array.
    pub pack: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Read,
    Write,
    /// An input and an output in one buffer.
    Overwrite,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    pub interface: Interface,
    pub outputs: Vec<Slot>,
    pub groups: usize,
    pub flops: u64,
    /// Set if it touches only a part of its operands.
    pub moved_bytes: Option<u64>,
    /// The slab that it reads, if all that it does is to dequantise that.
    pub dequantises: Option<PackedAs>,
}

// Every step hashes its launches, and these few fields tell nearly all of them apart.
impl Hash for Launch {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.interface.family, self.groups, self.flops).hash(state);
    }
}

impl Launch {
    /// The name of the word, if it has one, that says what share of its `flops` the data leaves it to do.
    pub const WORK_SHARE: &str = "work_share";

    /// The fraction of the launch's work that `groups` do.
    pub fn share(&self, groups: &Range<usize>) -> f64 {
        groups.len() as f64 / self.groups as f64
    }
}

/// What a family's CPU form is given. Every element is one word, since the launcher gives it f32 in place of f16.
pub struct Host<'a> {
    /// Each tensor that is only read, in order: its whole buffer, and where its elements lie in that.
    pub inputs: Vec<(&'a [u32], Layout)>,
    /// The buffer of each tensor that is written or overwritten, in order.
    pub outputs: Vec<&'a mut [u32]>,
    pub interface: &'a Interface,
    pub words: &'a [u32],
}

impl Host<'_> {
    /// The scalar parameter of this name.
    pub fn word(&self, name: &str) -> u32 {
        let place = self.interface.words.iter().position(|(known, _)| known == name);
        self.words[place.expect("a family reads only the words that it gives")]
    }

    /// A number, or a flag as 0 or 1.
    pub fn setting(&self, name: &str) -> usize {
        match self.interface.settings.iter().find(|(known, _)| *known == name) {
            Some((_, Setting::Number(number))) => *number,
            Some((_, Setting::Flag(flag))) => usize::from(*flag),
            _ => unreachable!("a family reads only the numbers and flags that it sets"),
        }
    }
}
