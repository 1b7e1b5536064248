//! Declares scenarios, puts them in order, and checks what must hold after each.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result};
use libtest_mimic::{Arguments, Trial};
use rctun_lab::{Daemon, Fabric, Host, OldSystem, Release, eventually, in_parallel};

use crate::fleet::{self, Shape, Turn};

pub const EVERY: &[Fabric] = &[Fabric::Native, Fabric::Rxe, Fabric::Siw];
pub const VERBS: &[Fabric] = &[Fabric::Rxe, Fabric::Siw];
pub const ALL_BUT_RXE: &[Fabric] = &[Fabric::Native, Fabric::Siw];
pub const ALL_BUT_SIW: &[Fabric] = &[Fabric::Native, Fabric::Rxe];
pub const RXE: &[Fabric] = &[Fabric::Rxe];
pub const SIW: &[Fabric] = &[Fabric::Siw];
pub const NATIVE: &[Fabric] = &[Fabric::Native];
/// For a scenario that runs on the older kernels alone.
pub const OLD_KERNELS: &[Fabric] = &[];

/// The mark of a scenario that runs on guests in the first tier too, and on the older kernels.
pub const CORE: bool = true;

/// How each failure's report starts. These are repeated last, since a log is often cut to its end.
static CAUSES: Mutex<Vec<String>> = Mutex::new(Vec::new());
const CAUSE_LINES: usize = 5;

/// A scenario's function, whose signature says which hosts it needs.
#[derive(Clone, Copy)]
pub enum Body {
    Pair(fn(&Host, &Host) -> Result<()>),
    /// Guests with two processors each.
    SmpPair(fn(&Host, &Host) -> Result<()>),
    Trio(fn(&Host, &Host, &Host) -> Result<()>),
    Crowd(fn(&[Host]) -> Result<()>),
    /// A pair that also has the released programs. It is run once for each.
    Released(fn(&Host, &Host, &Release) -> Result<()>),
}

pub struct Scenario {
    pub path: &'static str,
    pub fabrics: &'static [Fabric],
    pub body: Body,
    pub is_core: bool,
}

/// Declares a module's `SCENARIOS`, each as `FABRICS Body(function)`, which `CORE` may follow.
macro_rules! scenarios {
    ($($fabrics:ident $body:ident($function:ident) $($core:ident)?),* $(,)?) => {
        pub const SCENARIOS: &[crate::harness::Scenario] = &[$(crate::harness::Scenario {
            path: concat!(module_path!(), "::", stringify!($function)),
            fabrics: crate::harness::$fabrics,
            body: crate::harness::Body::$body($function),
            is_core: false $(|| crate::harness::$core)?,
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

impl Scenario {
    /// Whether it runs without being asked for, by a filter or by `--include-ignored`.
    fn is_in_first_tier(&self, fabric: Fabric) -> bool {
        self.is_core || (fabric == Fabric::Native && !self.shape().has_releases)
    }

    fn shape(&self) -> Shape {
        match self.body {
            Body::Pair(_) => Shape::PAIR,
            Body::SmpPair(_) => Shape { cpus: 2, ..Shape::PAIR },
            Body::Trio(_) => Shape { hosts: 3, ..Shape::PAIR },
            Body::Crowd(_) => Shape { hosts: 100, ..Shape::PAIR },
            Body::Released(_) => Shape { has_releases: true, ..Shape::PAIR },
        }
    }

    fn runs_on_old_kernels(&self) -> bool {
        self.fabrics.is_empty() || self.is_core && self.fabrics.contains(&Fabric::Rxe)
    }

    fn run(&self, fabric: Fabric, shape: Shape) -> Result<()> {
        let lab = fleet::borrow(fabric, shape)?;
        let hosts = &lab.hosts;
        let result = match self.body {
            Body::Pair(body) | Body::SmpPair(body) => body(&hosts[0], &hosts[1]),
            Body::Trio(body) => body(&hosts[0], &hosts[1], &hosts[2]),
            Body::Crowd(body) => body(hosts),
            Body::Released(body) => Release::all()?.iter().try_for_each(|release| {
                in_parallel(hosts, check_and_tidy)?;
                body(&hosts[0], &hosts[1], release).with_context(|| release.program.clone())
            }),
        };
        if let Err(error) = result.and_then(|()| in_parallel(hosts, check_and_tidy)) {
            let evidence: String = hosts.iter().take(3).map(evidence).collect();
            anyhow::bail!("{error:#}\n{evidence}");
        }
        fleet::give_back(shape, lab);
        Ok(())
    }
}

pub fn run(standalone: &[Standalone], modules: &[&'static [Scenario]]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    // One more thread, for the scenarios that need no turn.
    arguments.test_threads.get_or_insert(fleet::MAX_TURNS + 1);
    let only_first_tier = arguments.filter.is_none();
    let standalone = standalone.iter().map(|&(path, body)| {
        trial("", path, || Turn::take(None), body).with_ignored_flag(only_first_tier)
    });
    let scenarios = in_order(modules).into_iter().map(|(scenario, fabric, shape)| {
        // A few namespaces mostly wait.
        let is_heavy = fabric != Fabric::Native || matches!(scenario.body, Body::Crowd(_));
        let turn = move || is_heavy.then(|| Turn::take(Some(shape)));
        let prefix =
            shape.kernel.map_or(fabric.name().into(), |it| format!("linux-{}", it.kernel()));
        let is_in_first_tier = scenario.is_in_first_tier(fabric) && shape.kernel.is_none();
        trial(&format!("{prefix}::"), scenario.path, turn, move || scenario.run(fabric, shape))
            .with_ignored_flag(only_first_tier && !is_in_first_tier)
    });
    let mut trials: Vec<_> = standalone.chain(scenarios).collect();
    if let Some(filters) = arguments.filter.take_if(|filter| filter.contains(',')) {
        trials.retain(|trial| filters.split(',').any(|filter| trial.name().contains(filter)));
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    fleet::dismiss();
    for cause in CAUSES.lock().unwrap().iter() {
        println!("{cause}");
    }
    conclusion.exit_code()
}

/// Spreads each kind of host evenly over the run, so that scenarios seldom wait for the same ones.
/// Guests change their devices once, half-way through.
fn in_order(modules: &[&'static [Scenario]]) -> Vec<(&'static Scenario, Fabric, Shape)> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for &fabric in EVERY {
        for it in modules.iter().copied().flatten().filter(|it| it.fabrics.contains(&fabric)) {
            let guests = (fabric != Fabric::Native).then(|| it.shape());
            kinds.entry(guests).or_default().push((it, fabric, it.shape()));
        }
    }
    for it in modules.iter().copied().flatten().filter(|it| it.runs_on_old_kernels()) {
        for shape in OldSystem::ALL.map(|system| Shape { kernel: Some(system), ..it.shape() }) {
            kinds.entry(Some(shape)).or_default().push((it, Fabric::Rxe, shape));
        }
    }
    let mut placed = Vec::new();
    for runs in kinds.values() {
        placed.extend(runs.iter().enumerate().map(|(at, &run)| (1000 * at / runs.len(), run)));
    }
    placed.sort_by_key(|&(place, _)| place);
    placed.into_iter().map(|(_, run)| run).collect()
}

/// Its name is `path`, with `prefix` in place of the crate.
fn trial<T>(
    prefix: &str,
    path: &str,
    turn: impl FnOnce() -> T + Send + 'static,
    body: impl FnOnce() -> Result<()> + Send + 'static,
) -> Trial {
    let name = format!("{prefix}{}", path.split_once("::").expect("a module's path").1);
    Trial::test(name.clone(), move || {
        let _turn = turn();
        let start = Instant::now();
        let result = body();
        if std::env::var_os("RCTUN_LAB_TIMES").is_some() {
            eprintln!("{:5.1} s {name}", start.elapsed().as_secs_f64());
        }
        result.map_err(|error| {
            let report = format!("{error:#}");
            let start = Vec::from_iter(report.lines().take(CAUSE_LINES)).join("\n    ");
            CAUSES.lock().unwrap().push(format!("{name}: {start}"));
            report.into()
        })
    })
}

/// What must hold after every scenario.
fn check_and_tidy(host: &Host) -> Result<()> {
    host.run("if grep -s -A3 'panicked at' rctun.log; then false; fi")?;
    eventually("the interface to go with its daemon", || {
        host.run("test ! -e /sys/class/net/rct0")
    })?;
    host.check_kernel()?;
    host.renew_devices()?;
    if host.plan().fabric != Fabric::Native {
        // The socket of a killed sender would go on sending into the next scenario's tunnel.
        host.run("ss -Kt dst 198.51.100.0/24 or dst '[2001:db8::/64]'")?;
    }
    // Guard routes outlive their daemon.
    host.run("for family in -4 -6; do ip $family route flush table all proto 82; done")?;
    host.run("rm -rf ./* /run/rctun/*.state").map(drop)
}

fn evidence(host: &Host) -> String {
    format!("\n-- host {} --\n{}\n{}\n", host.name(), Daemon::post_mortem(host), host.console())
}
