//! `rctun bench`, beside running daemons.

use anyhow::{Result, ensure};
use rctun_lab::{Host, Report, eventually};

use crate::harness::scenarios;
use crate::support::mesh;

scenarios![VERBS Pair(an_ordinary_user_measures_all_three_paths)];

/// Without root, and with the locked memory that a login has by default.
const BENCH: &str =
    "exec setpriv --reuid 65534 --clear-groups prlimit --memlock=8388608 rctun bench";

fn an_ordinary_user_measures_all_three_paths(a: &Host, b: &Host) -> Result<()> {
    let _daemons = mesh([a, b], |_, config| config)?;
    let server = b.spawn(&format!("{BENCH} --server"))?;
    eventually("the server", || {
        ensure!(server.peek()?.stdout.contains("Listening"), "it is not listening");
        Ok(())
    })?;
    let report = Report::parse(&a.run(&format!("{BENCH} {} --seconds 0.3 --json", b.name()))?)?;

    report.expect("/encryption/in_use", false)?;
    ensure!(report.at("/encryption/open_bits_per_second")?.as_f64() > Some(0.0), "{report}");
    let device = format!("{}0", a.plan().fabric.name());
    let expected = [(device.as_str(), b.address(0)), ("rct0", b.tunnel()), ("eth0", b.address(0))];
    let paths = report.list("/paths")?;
    ensure!(paths.len() == expected.len(), "there are {} paths", paths.len());
    for (path, (via, address)) in paths.iter().zip(expected) {
        path.expect("/error", ())?;
        path.expect_words("/via", via)?;
        path.expect("/address", address.to_string())?;
        path.expect("/software_device", via == device)?;
        for figure in ["/send/bytes", "/receive/bytes", "/round_trip/count"] {
            path.expect_at_least(figure, 1)?;
        }
    }
    Ok(())
}
