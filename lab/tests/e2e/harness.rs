//! Runs scenarios, with as few boots as it can.
//!
//! Guests serve one scenario after another, on both kinds of device, so a scenario that passes must
//! leave their wires and devices as it found them. After a failure they are thrown away.

use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use rctun_lab::{Daemon, Fabric, Host, Lab, Plan, built, eventually, in_parallel};

pub const EVERY: &[Fabric] = &[Fabric::Native, Fabric::Rxe, Fabric::Siw];
pub const VERBS: &[Fabric] = &[Fabric::Rxe, Fabric::Siw];
pub const ALL_BUT_SIW: &[Fabric] = &[Fabric::Native, Fabric::Rxe];
pub const NATIVE: &[Fabric] = &[Fabric::Native];

/// A scenario's function, whose signature says which hosts it needs.
#[derive(Clone, Copy)]
pub enum Body {
    Pair(fn(&Host, &Host) -> Result<()>),
    /// Guests with two processors each.
    SmpPair(fn(&Host, &Host) -> Result<()>),
    Trio(fn(&Host, &Host, &Host) -> Result<()>),
    Crowd(fn(&[Host]) -> Result<()>),
}

pub struct Scenario {
    pub path: &'static str,
    pub fabrics: &'static [Fabric],
    pub body: Body,
}

/// Declares a module's `SCENARIOS`, each as `FABRICS Body(function)`.
macro_rules! scenarios {
    ($($fabrics:ident $body:ident($function:ident)),* $(,)?) => {
        pub const SCENARIOS: &[crate::harness::Scenario] = &[$(crate::harness::Scenario {
            path: concat!(module_path!(), "::", stringify!($function)),
            fabrics: crate::harness::$fabrics,
            body: crate::harness::Body::$body($function),
        }),*];
    };
}
pub(crate) use scenarios;

/// A test that makes its own hosts, if it needs any: its path and its function.
pub type Standalone = (&'static str, fn() -> Result<()>);

macro_rules! standalone {
    ($($function:ident),* $(,)?) => {
        &[$((concat!(module_path!(), "::", stringify!($function)), $function)),*]
    };
}
pub(crate) use standalone;

/// What decides whether guests can serve a scenario: how many they are, and their processors.
type Shape = (u8, u8);

static IDLE: Mutex<Vec<(Shape, Lab)>> = Mutex::new(Vec::new());

impl Scenario {
    fn shape(&self) -> Shape {
        match self.body {
            Body::Pair(_) => (2, 1),
            Body::SmpPair(_) => (2, 2),
            Body::Trio(_) => (3, 1),
            Body::Crowd(_) => (64, 1),
        }
    }

    fn run(&self, fabric: Fabric) -> Result<()> {
        let shape = self.shape();
        let lab = lab_for(fabric, shape)?;
        let hosts = &lab.hosts;
        let result = match self.body {
            Body::Pair(body) | Body::SmpPair(body) => body(&hosts[0], &hosts[1]),
            Body::Trio(body) => body(&hosts[0], &hosts[1], &hosts[2]),
            Body::Crowd(body) => body(hosts),
        };
        if let Err(error) = result.and_then(|()| in_parallel(hosts, check_and_tidy)) {
            let evidence: String = hosts.iter().take(3).map(evidence).collect();
            anyhow::bail!("{error:#}\n{evidence}");
        }
        if fabric != Fabric::Native {
            IDLE.lock().unwrap().push((shape, lab));
        }
        Ok(())
    }
}

pub fn run(standalone: &[Standalone], modules: &[&'static [Scenario]]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Most scenarios wait more than they work, so two at once suit even a small machine.
    arguments.test_threads.get_or_insert(2);
    let scenarios = modules.iter().copied().flatten();
    let mut runs: Vec<_> =
        scenarios.flat_map(|it| it.fabrics.iter().map(move |&fabric| (it, fabric))).collect();
    runs.sort_by_key(|&(it, fabric)| (fabric != Fabric::Native, it.shape(), fabric.name()));

    // The standalone tests are long and leave a core idle, which the native scenarios then use.
    let standalone = standalone.iter().map(|&(path, body)| trial("", path, body));
    let scenarios = runs.into_iter().map(|(scenario, fabric)| {
        trial(&format!("{}::", fabric.name()), scenario.path, move || scenario.run(fabric))
    });
    let mut trials: Vec<_> = standalone.chain(scenarios).collect();
    if let Some(filters) = arguments.filter.take_if(|filter| filter.contains(',')) {
        trials.retain(|trial| filters.split(',').any(|filter| trial.name().contains(filter)));
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    IDLE.lock().unwrap().clear();
    conclusion.exit_code()
}

/// Its name is `path`, with `prefix` in place of the crate.
fn trial(prefix: &str, path: &str, body: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    let name = format!("{prefix}{}", path.split_once("::").expect("a module's path").1);
    Trial::test(name.clone(), move || {
        let start = Instant::now();
        let result = body();
        if std::env::var_os("RCTUN_LAB_TIMES").is_some() {
            eprintln!("{:5.1} s {name}", start.elapsed().as_secs_f64());
        }
        result.map_err(|error| format!("{error:#}").into())
    })
}

/// Scenarios come sorted by shape, so idle guests of another shape will not be needed again.
fn lab_for(fabric: Fabric, shape: Shape) -> Result<Lab> {
    let mut idle = IDLE.lock().unwrap();
    idle.retain(|(other, _)| *other == shape);
    let reused = idle.pop_if(|_| fabric != Fabric::Native);
    drop(idle);
    if let Some((_, mut lab)) = reused {
        in_parallel(&mut lab.hosts, |host| host.change_devices(fabric))?;
        return Ok(lab);
    }
    let (hosts, cpus) = shape;
    let files = vec![built("rctun")?, built("probe")?];
    Plan { hosts, cpus, wires: 2, files, ..Plan::new(fabric) }.start()
}

/// What must hold after every scenario.
fn check_and_tidy(host: &Host) -> Result<()> {
    host.run("if grep -s -A3 'panicked at' rctun.log; then false; fi")?;
    eventually("the interface to go with its daemon", || {
        host.run("test ! -e /sys/class/net/rct0")
    })?;
    host.check_kernel()?;
    host.run("rm -rf ./*").map(drop)
}

fn evidence(host: &Host) -> String {
    let console = host.console();
    let lines: Vec<_> = console.lines().collect();
    let console = lines[lines.len().saturating_sub(30)..].join("\n");
    format!("\n-- host {} --\n{}\n{console}\n", host.name(), Daemon::post_mortem(host))
}
