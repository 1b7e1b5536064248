//! Newly registered memory, on its way from the control thread to a lane.

use std::sync::Arc;

use super::{Access, DeviceId, Error, Fabric, Registration};
use crate::buffer::{Region, Ring, RxPool};

/// A registered region that nothing else refers to.
#[derive(Debug)]
pub struct Chunk(Registration);

impl Chunk {
    pub fn new(
        fabric: &mut dyn Fabric,
        device: DeviceId,
        region: Region,
        access: Access,
    ) -> Result<Self, Error> {
        fabric.register(device, Arc::new(region), access).map(Self)
    }

    /// Adds the memory to a receive pool. The registration must outlive the pool's receives.
    pub(super) fn feed(self, pool: &mut RxPool) -> Registration {
        // SAFETY: the region came by value, and a chunk is used up by its one use.
        unsafe { pool.grow(self.0.region().clone(), self.0.lkey) };
        self.0
    }

    /// Makes the memory a ring. The peer can write it until the registration is dropped.
    pub fn into_ring(self) -> (Ring, Registration) {
        // SAFETY: the region came by value, and a chunk is used up by its one use.
        (unsafe { Ring::new(self.0.region().clone()) }, self.0)
    }
}
