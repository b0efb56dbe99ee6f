//! Host memory that kernels on several threads read and write.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

const CACHE_LINE: usize = 64;

pub struct Words {
    start: NonNull<u32>,
    layout: Layout,
}

// SAFETY: it owns plain memory, and all access to that is through unsafe functions.
unsafe impl Send for Words {}
// SAFETY: as above.
unsafe impl Sync for Words {}

impl Words {
    /// `None` if memory has run out.
    pub fn zeroed(bytes: u64) -> Option<Self> {
        let layout = Layout::from_size_align(usize::try_from(bytes).ok()?.max(CACHE_LINE), CACHE_LINE).ok()?;
        // SAFETY: the size is not zero.
        Some(Self { start: NonNull::new(unsafe { alloc::alloc_zeroed(layout) }.cast())?, layout })
    }

    fn len(&self) -> usize {
        self.layout.size() / size_of::<u32>()
    }

    /// # Safety
    /// Nothing may write the buffer while the slice lives.
    pub unsafe fn as_slice(&self) -> &[u32] {
        // SAFETY: the memory is ours and initialised.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len()) }
    }

    /// # Safety
    /// Nothing else may touch the buffer while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that access is exclusive")]
    pub unsafe fn as_mut_slice(&self) -> &mut [u32] {
        // SAFETY: the memory is ours and initialised.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len()) }
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr().cast(), self.layout) }
    }
}

/// An operand's first element, in a buffer or in an iota.
#[derive(Clone, Copy)]
pub struct Pointer {
    buffer: Option<NonNull<u32>>,
    offset: i64,
}

// SAFETY: it is only an address; using it is unsafe.
unsafe impl Send for Pointer {}
// SAFETY: as above.
unsafe impl Sync for Pointer {}

impl Pointer {
    /// `used` is every position that the kernel may touch.
    pub fn new(words: Option<&Words>, offset: i64, used: Range<i64>) -> Self {
        assert!(
            words.is_none_or(|words| used.start >= 0 && used.end <= words.len() as i64),
            "a kernel overruns its buffer"
        );
        Self { buffer: words.map(|words| words.start), offset }
    }

    pub fn moved(self, by: i64) -> Self {
        Self { offset: self.offset + by, ..self }
    }

    /// The address, or an iota's value.
    pub fn locate(self) -> Result<*mut u32, i64> {
        self.buffer.map(|start| start.as_ptr().wrapping_offset(self.offset as isize)).ok_or(self.offset)
    }

    /// The address of an operand that is known to be a buffer.
    pub fn address(self) -> *mut u32 {
        self.locate().expect("an iota has no address")
    }

    /// # Safety
    /// It must be within the bounds that it was made with, in a buffer that is alive, and not being written.
    pub unsafe fn read(self) -> u32 {
        // SAFETY: the caller's promise.
        self.locate().map_or_else(|index| index as u32, |address| unsafe { *address })
    }
}
