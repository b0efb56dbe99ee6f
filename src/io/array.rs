//! An array on the host, in any of the number types that files hold.

use std::borrow::Cow;
use std::collections::BTreeMap;

use half::{bf16, f16};

use super::{Parsed, Tensors};
use crate::tensor::call::op;
use crate::{DType, Device, Error, Result, Tensor, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

impl Number {
    /// The bytes of one element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            DType::I32 => Self::I32,
            DType::F16 => Self::F16,
            DType::F32 => Self::F32,
        }
    }

    /// The nearest tensor type.
    pub fn dtype(self) -> DType {
        match self {
            Self::Bool => DType::Bool,
            Self::F16 => DType::F16,
            Self::BF16 | Self::F32 | Self::F64 => DType::F32,
            _ => DType::I32,
        }
    }

    /// The bytes of an array of `shape`.
    pub fn size_of(self, shape: &[usize]) -> Parsed<usize> {
        // An empty array's other axes must not overflow either.
        let extent = shape.iter().try_fold(self.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
        let extent = extent.ok_or_else(|| format!("the header's shape {shape:?} is impossibly large"))?;
        Ok(if shape.contains(&0) { 0 } else { extent })
    }

    /// The value of one little-endian element.
    fn value(self, bytes: &[u8]) -> f64 {
        macro_rules! read {
            ($number:ty) => {
                <$number>::from_le_bytes(std::array::from_fn(|at| bytes[at]))
            };
        }
        match self {
            Self::Bool => (bytes[0] != 0).into(),
            Self::U8 => bytes[0].into(),
            Self::I8 => read!(i8).into(),
            Self::U16 => read!(u16).into(),
            Self::I16 => read!(i16).into(),
            Self::U32 => read!(u32).into(),
            Self::I32 => read!(i32).into(),
            Self::U64 => read!(u64) as f64,
            Self::I64 => read!(i64) as f64,
            Self::F16 => read!(f16).into(),
            Self::BF16 => read!(bf16).into(),
            Self::F32 => read!(f32).into(),
            Self::F64 => read!(f64),
        }
    }
}

/// Row-major, little-endian elements.
pub struct Array<'a> {
    pub number: Number,
    pub shape: Vec<usize>,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> Array<'a> {
    /// Checks that `bytes` holds exactly the elements that a header promised.
    pub fn new(number: Number, shape: Vec<usize>, bytes: impl Into<Cow<'a, [u8]>>) -> Parsed<Self> {
        let bytes = bytes.into();
        let promised = number.size_of(&shape)?;
        if bytes.len() < promised {
            return Err(format!("cut short: shape {shape:?} needs {promised} bytes, but there are {}", bytes.len()));
        }
        if bytes.len() > promised {
            return Err(format!("there is more data than the {promised} bytes of the header's shape {shape:?}"));
        }
        Ok(Self { number, shape, bytes })
    }

    /// Reads a tensor back from its device.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let words = tensor.device().block_on("save", tensor.words())?;
        let number = Number::of(tensor.dtype());
        let mut bytes = error::with_room::<u8>(words.len() * number.size())?;
        let words = words.into_iter();
        match number {
            Number::Bool => bytes.extend(words.map(|word| u8::from(word != 0))),
            Number::F16 => bytes.extend(words.flat_map(|word| f16::from_f32(f32::from_bits(word)).to_le_bytes())),
            _ => bytes.extend(words.flat_map(u32::to_le_bytes)),
        }
        Ok(Self { number, shape: tensor.shape().to_vec(), bytes: bytes.into() })
    }

    /// Converts big-endian elements to little-endian.
    pub fn swap_bytes(&mut self) {
        if self.number.size() > 1 {
            self.bytes.to_mut().chunks_exact_mut(self.number.size()).for_each(<[u8]>::reverse);
        }
    }

    /// A copy whose axis `i` is this array's axis `axes[i]`.
    #[cfg(feature = "data")]
    pub fn permuted(&self, axes: &[usize]) -> Parsed<Array<'static>> {
        let shape: Vec<usize> = axes.iter().map(|&axis| self.shape[axis]).collect();
        let size = self.number.size();
        let stride = |&axis: &usize| self.shape[axis + 1..].iter().product::<usize>() * size;
        let strides: Vec<usize> = axes.iter().map(stride).collect();
        let mut bytes = with_room(self.bytes.len())?;
        let mut position = vec![0; shape.len()];
        let mut from = 0;
        while bytes.len() < self.bytes.len() {
            bytes.extend_from_slice(&self.bytes[from..from + size]);
            for axis in (0..shape.len()).rev() {
                position[axis] += 1;
                from += strides[axis];
                if position[axis] < shape[axis] {
                    break;
                }
                position[axis] = 0;
                from -= shape[axis] * strides[axis];
            }
        }
        Ok(Array { number: self.number, shape, bytes: bytes.into() })
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = f64> {
        self.bytes.chunks_exact(self.number.size()).map(|element| self.number.value(element))
    }

    /// The elements as words of the nearest tensor type, unless one does not fit.
    fn words(&self) -> Parsed<Vec<u32>> {
        if matches!(self.number, Number::F32 | Number::I32) {
            return gather(self.bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
        }
        let dtype = self.number.dtype();
        let mut words = with_room(self.values().len())?;
        for (index, value) in self.values().enumerate() {
            let kept = dtype.value(dtype.word(value));
            let fits = if dtype.is_float() { kept.is_finite() == value.is_finite() } else { kept == value };
            if !fits {
                return Err(format!("element {index} is {value:?}, past {dtype}'s range"));
            }
            words.push(dtype.word(value));
        }
        Ok(words)
    }

    /// Uploads the array. `blame` builds the error if the fault is the array's, and not the device's.
    pub fn to_tensor(&self, device: &Device, blame: impl Fn(String) -> Error) -> Result<Tensor> {
        let dtype = self.number.dtype();
        let words = self.words().map_err(&blame)?;
        op("load", &[], || Tensor::from_words(&words, dtype, &self.shape, device)).map_err(|error| match error {
            Error::Invalid { message, .. } => blame(message),
            other => other,
        })
    }
}

/// [`error::with_room`], for a reader that will add its file's name.
fn with_room<T>(len: usize) -> Parsed<Vec<T>> {
    error::with_room(len).map_err(|error| error.to_string())
}

/// [`error::gather`], for a reader that will add its file's name.
pub fn gather<T>(elements: impl ExactSizeIterator<Item = T>) -> Parsed<Vec<T>> {
    error::gather(elements).map_err(|error| error.to_string())
}

pub type Arrays<'a> = BTreeMap<String, Array<'a>>;

pub fn download(tensors: &Tensors) -> Result<Arrays<'static>> {
    crate::eval(tensors.values())?;
    tensors.iter().map(|(name, tensor)| Ok((name.clone(), Array::of(tensor)?))).collect()
}

pub fn upload(arrays: Arrays, device: &Device, blame: impl Fn(String) -> Error) -> Result<Tensors> {
    let upload = |(name, array): (String, Array)| {
        let tensor = array.to_tensor(device, |cause| blame(format!("{name}: {cause}")))?;
        Ok((name, tensor))
    };
    arrays.into_iter().map(upload).collect()
}
