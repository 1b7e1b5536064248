//! What encryption costs, and how it compares with other encrypted tunnels.

use anyhow::Result;
use rctun_lab::Config;

use crate::contender::Contender::{self, EncryptingOpenVpn, Memory, Rctun, WireGuard, WireGuardGo};
use crate::meter::STREAM;
use crate::report::{Series, Unit};
use crate::run::Run;

/// That of the wire less the headers, and two that the underlay has to fragment.
const RIVAL_MTUS: [(&str, u16); 3] = [("8,900", 8900), ("26,000", 26_000), ("60,000", 60_000)];
const PLAIN: Contender = Rctun(|config| config);
const ENCRYPTED: (&str, Contender) = ("encrypted", Rctun(encrypted));

type AtMtu = fn(u16) -> Contender;

fn encrypted(config: Config) -> Config {
    config.interface("key-file", Config::KEY_FILE).interface("encrypt", "require")
}

pub fn on_memory(run: &mut Run) -> Result<()> {
    Config::share_a_key(run.hosts)?;
    let contenders = [("encrypted", Memory(encrypted)), ("plain", Memory(|config| config))];
    run.under_each_congestion(|run| {
        let [sealed, plain] = run.race(contenders, STREAM, |link| link.stream())?;
        run.compare("Encrypted iperf3", &sealed[0], &plain[0]).at_least(0.6);
        run.compare("CPU of the tunnel", &sealed[1], &plain[1]);
        Ok(())
    })?;
    let [[sealed], [plain]] =
        run.race(contenders, [Unit::Kilopackets], |link| Ok([link.datagrams("64")?]))?;
    run.compare("Encrypted 64-byte UDP delivered", &sealed, &plain).at_least(0.8);
    Ok(())
}

pub fn on_tcp(run: &mut Run) -> Result<()> {
    Config::share_a_key(run.hosts)?;
    run.under_each_congestion(|run| {
        let [sealed, plain] =
            run.race([ENCRYPTED, ("plain", PLAIN)], STREAM, |link| link.stream())?;
        run.compare("Encrypted iperf3", &sealed[0], &plain[0]).at_least(0.6);
        Ok(())
    })
}

pub fn against_rivals(run: &mut Run) -> Result<()> {
    Config::share_a_key(run.hosts)?;
    let version = |package| {
        run.hosts[0]
            .read::<String>(&format!("dpkg-query -Wf '${{source:Upstream-Version}}' {package}"))
    };
    let rivals: [(String, AtMtu); 2] = [
        (format!("OpenVPN {}", version("openvpn")?), |mtu| EncryptingOpenVpn { mtu }),
        (format!("wireguard-go {}", version("wireguard-go")?), |mtu| WireGuardGo { mtu }),
    ];
    run.under_each_congestion(|run| {
        for (name, rival) in &rivals {
            let [first, second, third] = RIVAL_MTUS.map(|(label, mtu)| (label, rival(mtu)));
            let [[ours], others @ ..] =
                run.race([ENCRYPTED, first, second, third], [Unit::Gigabits], |link| {
                    Ok([link.stream()?[0]])
                })?;
            let best =
                others.into_iter().flatten().max_by(|a, b| a.median().total_cmp(&b.median()));
            let best = best.expect("there are three");
            let best = Series { label: format!("{name} at MTU {}", best.label), ..best };
            run.compare("Encrypted iperf3", &ours, &best).at_least(2.0);
        }
        Ok(())
    })
}

pub fn in_guests(run: &mut Run) -> Result<()> {
    Config::share_a_key(run.hosts)?;
    run.under_each_congestion(|run| {
        let contenders = [ENCRYPTED, ("plain", PLAIN), ("WireGuard", WireGuard)];
        let [sealed, plain, wireguard] = run.race(contenders, STREAM, |link| link.stream())?;
        run.compare("Encrypted iperf3", &sealed[0], &plain[0]);
        run.compare("Encrypted iperf3", &sealed[0], &wireguard[0]);
        Ok(())
    })
}
