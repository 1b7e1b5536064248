//! An allocator that counts by thread, so that other tests can run meanwhile.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static COUNT: Cell<usize> = const { Cell::new(0) };
    /// Bytes allocated less bytes freed. It wraps, since a thread can free another's blocks.
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator unchanged. The trait's own `realloc` and
// `alloc_zeroed` are built on `alloc`, so they count too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNT.set(COUNT.get() + 1);
        BYTES.set(BYTES.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promise is the one that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get().wrapping_sub(layout.size()));
        // SAFETY: the block came from `System`.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// How often this thread allocates during `action`.
pub fn during(action: impl FnOnce()) -> usize {
    let before = COUNT.get();
    action();
    COUNT.get() - before
}

/// How many more bytes this thread holds after `action`, which must not free more than it takes.
pub fn kept_by(action: impl FnOnce()) -> usize {
    let before = BYTES.get();
    action();
    BYTES.get().wrapping_sub(before)
}

#[test]
fn allocations_are_counted() {
    assert_eq!(during(|| drop(std::hint::black_box(Box::new(1)))), 1);
    let mut kept = Vec::<u8>::new();
    assert_eq!(kept_by(|| kept = std::hint::black_box(vec![0; 100])[..7].to_vec()), 7);
}
