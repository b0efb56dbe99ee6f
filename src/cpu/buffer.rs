//! Host memory that kernels on several threads read and write.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use half::f16;
use memmap2::MmapMut;

use crate::DType;
use crate::dtype::Word;

const CACHE_LINE: usize = 64;
/// From this size, a buffer has pages of its own. The allocator would keep freed ones, and a run whose shapes vary would
/// then hold twice what was planned.
const OWN_PAGES: usize = 256 << 10;

pub struct Words {
    start: NonNull<u32>,
    layout: Layout,
    /// `None` for memory from the allocator, which is all that a browser has.
    pages: Option<MmapMut>,
}

// SAFETY: it owns plain memory, and all access to that is through unsafe functions.
unsafe impl Send for Words {}
// SAFETY: as above.
unsafe impl Sync for Words {}

impl Words {
    /// `None` if memory has run out.
    pub fn zeroed(bytes: u64) -> Option<Self> {
        let layout = Layout::from_size_align(usize::try_from(bytes).ok()?.max(CACHE_LINE), CACHE_LINE).ok()?;
        let mut pages = (layout.size() >= OWN_PAGES).then(|| MmapMut::map_anon(layout.size()).ok()).flatten();
        // Streaming through weights misses the TLB less in huge pages. A kernel that has none refuses, which is harmless.
        #[cfg(target_os = "linux")]
        if let Some(pages) = &pages {
            drop(pages.advise(memmap2::Advice::HugePage));
        }
        let start = match &mut pages {
            Some(pages) => pages.as_mut_ptr(),
            // SAFETY: the size is not zero.
            None => unsafe { alloc::alloc_zeroed(layout) },
        };
        Some(Self { start: NonNull::new(start.cast())?, layout, pages })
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
        if self.pages.is_none() {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr().cast(), self.layout) }
        }
    }
}

/// An operand's first element, in a buffer or in an iota (an index range with no memory).
#[derive(Clone, Copy, PartialEq)]
pub struct Pointer {
    buffer: Option<NonNull<u32>>,
    is_half: bool,
    offset: i64,
}

/// What a [`Pointer`] points to.
#[derive(Clone, Copy)]
pub enum Place {
    Word(*mut u32),
    Half(*mut f16),
    /// An iota's value.
    Index(i64),
}

// SAFETY: it is only an address; using it is unsafe.
unsafe impl Send for Pointer {}
// SAFETY: as above.
unsafe impl Sync for Pointer {}

impl Pointer {
    /// The first element of an iota.
    pub const IOTA: Self = Self { buffer: None, is_half: false, offset: 0 };

    /// The first element of a buffer. `used` is every position that may be touched.
    pub fn new(words: &Words, dtype: DType, used: Range<i64>) -> Self {
        let room = words.layout.size() as u64 / dtype.bytes();
        assert!(used.start >= 0 && used.end <= room as i64, "a kernel overruns its buffer");
        Self { buffer: Some(words.start), is_half: dtype == DType::F16, offset: 0 }
    }

    pub fn moved(self, by: i64) -> Self {
        Self { offset: self.offset + by, ..self }
    }

    #[inline(always)]
    pub fn locate(self) -> Place {
        let offset = self.offset as isize;
        match self.buffer {
            Some(start) if self.is_half => Place::Half(start.as_ptr().cast::<f16>().wrapping_offset(offset)),
            Some(start) => Place::Word(start.as_ptr().wrapping_offset(offset)),
            None => Place::Index(self.offset),
        }
    }

    /// The address, if the elements are words in a buffer.
    #[inline(always)]
    pub fn words(self) -> Option<*mut u32> {
        if let Place::Word(address) = self.locate() { Some(address) } else { None }
    }

    /// The address of elements that are known to be words in a buffer.
    pub fn address(self) -> *mut u32 {
        self.words().expect("an iota and halves are never used in place")
    }

    /// # Safety
    /// It must be within the bounds that it was made with, in a buffer that is alive, and not being written.
    #[inline(always)]
    pub unsafe fn read(self) -> u32 {
        // SAFETY: the caller's promise.
        unsafe {
            match self.locate() {
                Place::Word(address) => *address,
                Place::Half(address) => (*address).to_word(),
                Place::Index(index) => index as u32,
            }
        }
    }
}
