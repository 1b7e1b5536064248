//! The guests that scenarios share, and whose turn it is to keep the processors busy.
//!
//! Guests serve one scenario after another, on both kinds of device, so a scenario that passes must
//! leave their wires and devices as it found them. After a failure they are thrown away.

use std::sync::{Condvar, Mutex};

use anyhow::Result;
use rctun_lab::{Fabric, Lab, OldSystem, Plan, Release, built, in_parallel};

/// More heavy tests than this at once would make emulated guests miss their deadlines.
pub const MAX_TURNS: usize = 2;

/// What decides whether hosts can serve a scenario.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub hosts: u8,
    pub cpus: u8,
    pub has_releases: bool,
    pub kernel: Option<OldSystem>,
}

impl Shape {
    pub const PAIR: Self = Self { hosts: 2, cpus: 1, has_releases: false, kernel: None };
}

static IDLE: Mutex<Vec<(Shape, Lab)>> = Mutex::new(Vec::new());
static TURNS: Mutex<Vec<Option<Shape>>> = Mutex::new(Vec::new());
static TURN_ENDED: Condvar = Condvar::new();

/// Leave to run a heavy test, until this is dropped.
pub struct Turn(Option<Shape>);

impl Turn {
    /// Waits for it. Only pairs have enough scenarios to repay a second boot, so those of any
    /// other shape wait for each other.
    pub fn take(shape: Option<Shape>) -> Self {
        let is_rare = shape.is_some_and(|shape| shape != Shape::PAIR);
        let must_wait =
            |turns: &mut Vec<_>| turns.len() == MAX_TURNS || (is_rare && turns.contains(&shape));
        TURN_ENDED.wait_while(TURNS.lock().unwrap(), must_wait).unwrap().push(shape);
        Self(shape)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut turns = TURNS.lock().unwrap();
        let own = turns.iter().position(|&shape| shape == self.0).expect("it was taken");
        turns.remove(own);
        TURN_ENDED.notify_all();
    }
}

/// Idle guests if there are any of that shape, or else new hosts.
pub fn borrow(fabric: Fabric, shape: Shape) -> Result<Lab> {
    let fits = |(other, _): &mut (Shape, Lab)| fabric != Fabric::Native && *other == shape;
    let reused = IDLE.lock().unwrap().extract_if(.., fits).next();
    if let Some((_, mut lab)) = reused {
        in_parallel(&mut lab.hosts, |host| host.change_devices(fabric))?;
        return Ok(lab);
    }
    let Shape { hosts, cpus, has_releases, kernel } = shape;
    let mut files = vec![built("rctun")?, built("probe")?, built("libfake_card.so")?];
    if has_releases {
        files.extend(Release::all()?.iter().map(|release| release.path(&release.program)));
    }
    Plan { hosts, cpus, wires: 2, kernel, files, ..Plan::new(fabric) }.start()
}

/// Keeps guests for the next scenario. Namespaces are quicker made anew.
pub fn give_back(shape: Shape, lab: Lab) {
    if lab.hosts[0].plan().fabric != Fabric::Native {
        IDLE.lock().unwrap().push((shape, lab));
    }
}

pub fn dismiss() {
    IDLE.lock().unwrap().clear();
}
