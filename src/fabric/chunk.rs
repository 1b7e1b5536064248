//! Registering memory. The type says who may write it: only the local device, or a peer too.

use std::sync::Arc;

use super::{Access, DeviceId, Error, Fabric, Registration};
use crate::buffer::{Pinned, Region, Ring, RxPool};

impl Registration {
    /// Registers memory that no peer can write, such as a transmit pool.
    pub fn local(
        fabric: &mut dyn Fabric,
        device: DeviceId,
        region: Arc<Region>,
    ) -> Result<Self, Error> {
        let pinned = Some(Pinned::new(region.clone()));
        // SAFETY: `register` has requirements only for remote access.
        let registration = unsafe { fabric.register(device, region, Access::Local) }?;
        Ok(Self { _pinned: pinned, ..registration })
    }
}

/// Memory for a receive pool. No peer can write it, and nothing else refers to it.
#[derive(Debug)]
pub struct Chunk(Registration);

impl Chunk {
    pub fn new(fabric: &mut dyn Fabric, device: DeviceId, region: Region) -> Result<Self, Error> {
        Registration::local(fabric, device, Arc::new(region)).map(Self)
    }

    pub fn registration(&self) -> &Registration {
        &self.0
    }

    /// Adds the memory to a receive pool. The registration must outlive the pool's receives.
    pub(super) fn add_to(self, pool: &mut RxPool) -> Registration {
        // SAFETY: the region came by value, a `Fabric` gives it to nothing else, and this call
        // consumes the chunk. A `Region` itself gives no safe access to its bytes.
        unsafe { pool.grow(self.0.region().clone(), self.0.lkey) };
        self.0
    }
}

/// Memory that a peer may write until this is dropped. It can be read only through `ring`.
#[derive(Debug)]
pub struct WritableChunk {
    pub ring: Ring,
    pub registration: Registration,
}

impl WritableChunk {
    pub fn new(fabric: &mut dyn Fabric, device: DeviceId, region: Region) -> Result<Self, Error> {
        let region = Arc::new(region);
        // SAFETY: the region came by value, so no pool has it, and a ring creates no reference to it.
        unsafe {
            let registration = fabric.register(device, region.clone(), Access::RemoteWrite)?;
            Ok(Self { ring: Ring::new(region), registration })
        }
    }
}
