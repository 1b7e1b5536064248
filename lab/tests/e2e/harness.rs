//! Runs scenarios, with as few boots as it can.
//!
//! Guests serve one scenario after another, so a scenario that passes must leave their wires and
//! devices as it found them. After a failure they are thrown away.

use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Result, ensure};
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

/// What decides whether a lab can serve a scenario: the fabric, hosts and processors.
type Shape = (Fabric, u8, u8);

static IDLE: Mutex<Vec<(Shape, Lab)>> = Mutex::new(Vec::new());

impl Scenario {
    fn shape(&self, fabric: Fabric) -> Shape {
        match self.body {
            Body::Pair(_) => (fabric, 2, 1),
            Body::SmpPair(_) => (fabric, 2, 2),
            Body::Trio(_) => (fabric, 3, 1),
            Body::Crowd(_) => (fabric, 64, 1),
        }
    }

    fn run(&self, fabric: Fabric) -> Result<()> {
        let shape = self.shape(fabric);
        let lab = lab_for(shape)?;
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

pub fn run(modules: &[&'static [Scenario]]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Most scenarios wait more than they work, so two at once suit even a small machine.
    arguments.test_threads.get_or_insert(2);
    let mut trials = Vec::new();
    for &fabric in EVERY {
        let scenarios = modules.iter().copied().flatten();
        let mut scenarios: Vec<_> = scenarios.filter(|it| it.fabrics.contains(&fabric)).collect();
        scenarios.sort_by_key(|scenario| {
            let (_, hosts, cpus) = scenario.shape(fabric);
            (hosts, cpus)
        });
        trials.extend(scenarios.into_iter().map(|scenario| {
            let name = scenario.path.replacen(
                module_path!().split("::").next().unwrap(),
                fabric.name(),
                1,
            );
            Trial::test(name.clone(), move || {
                let start = Instant::now();
                let result = scenario.run(fabric);
                if std::env::var_os("RCTUN_LAB_TIMES").is_some() {
                    eprintln!("{:5.1} s {name}", start.elapsed().as_secs_f64());
                }
                Ok(result?)
            })
        }));
    }
    if let Some(filters) = arguments.filter.take_if(|filter| filter.contains(',')) {
        trials.retain(|trial| filters.split(',').any(|filter| trial.name().contains(filter)));
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    IDLE.lock().unwrap().clear();
    conclusion.exit_code()
}

/// Scenarios come sorted by shape, so an idle lab of another shape will not be needed again.
fn lab_for(shape: Shape) -> Result<Lab> {
    let mut idle = IDLE.lock().unwrap();
    idle.retain(|(other, _)| *other == shape);
    if let Some((_, lab)) = idle.pop() {
        return Ok(lab);
    }
    drop(idle);
    let (fabric, hosts, cpus) = shape;
    let files = vec![built("rctun")?, built("probe")?];
    Plan { hosts, cpus, wires: 2, files, ..Plan::new(fabric) }.start()
}

/// What must hold after every scenario.
fn check_and_tidy(host: &Host) -> Result<()> {
    host.run("if grep -s -A3 'panicked at' rctun.log; then false; fi")?;
    eventually("the interface to go with its daemon", || {
        host.run("test ! -e /sys/class/net/rct0")
    })?;
    let console = host.console();
    ensure!(!console.contains("BUG:") && !console.contains("Oops"), "the kernel crashed");
    host.run("rm -rf ./*").map(drop)
}

fn evidence(host: &Host) -> String {
    let console = host.console();
    let lines: Vec<_> = console.lines().collect();
    let console = lines[lines.len().saturating_sub(30)..].join("\n");
    format!("\n-- host {} --\n{}\n{console}\n", host.name(), Daemon::post_mortem(host))
}
