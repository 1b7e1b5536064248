//! Enhanced Connection Establishment: options, such as selective repeat, that two RoCE cards of one
//! vendor agree on. The caller offers its card's, the other card reduces them, and both take the rest.
//!
//! The two verbs came with rdma-core 31, so they are looked up when they are needed.

use std::ffi::{CStr, c_int};

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fabric::verbs::queue_pair::Pair;
use crate::fabric::verbs::sys;

pub const OPTIONS_LEN: usize = size_of::<Options>();

/// All zeros stand for none.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Options {
    vendor: U32,
    bits: U32,
}

/// `struct ibv_ece`: the vendor, the options, and a mask that has to be zero.
type Ece = [u32; 3];

/// Calls `ibv_query_ece` or `ibv_set_ece`. `None` if the library, the provider or the card lacks it.
fn call(name: &CStr, pair: &Pair, mut ece: Ece) -> Option<Ece> {
    type Verb = unsafe extern "C" fn(*mut sys::ibv_qp, *mut Ece) -> c_int;
    // SAFETY: both verbs have this signature, and a null pointer becomes `None`. The pair is live.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let verb = std::mem::transmute::<*mut libc::c_void, Option<Verb>>(symbol)?;
        (verb(pair.as_ptr(), &mut ece) == 0).then_some(ece)
    }
}

impl Options {
    /// Those that a new pair offers, or that a connected one has agreed to.
    pub fn of(pair: &Pair) -> Option<Self> {
        let [vendor, bits, _] = call(c"ibv_query_ece", pair, Ece::default())?;
        (bits != 0).then(|| Self { vendor: vendor.into(), bits: bits.into() })
    }

    /// Gives the peer's options to a pair that is not connected yet. Returns whether it takes them.
    pub fn give_to(self, pair: &Pair) -> bool {
        self.bits != 0
            && Self::of(pair).is_some_and(|own| own.vendor == self.vendor)
            && call(c"ibv_set_ece", pair, [self.vendor.get(), self.bits.get(), 0]).is_some()
    }
}
