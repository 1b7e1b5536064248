//! `rctun hosts`.

use super::*;

const OWN: &str = "198.51.100.1 own-rct\n2001:db8::1 own-rct\n";

#[test]
fn every_name_becomes_one_harmless_word() {
    let long = "x".repeat(64);
    let cases = [
        ("Node-2.example.com", "node-2"),
        ("a b\t#c\n192.0.2.9", "a-b--c-192"),
        ("--é", "198-51-100-4"),
        ("localhost", "198-51-100-5"),
        ("198.51.100.6", "198-51-100-6"),
        ("twin@198.51.100.7", "twin-198-51-100-7"),
        ("TWIN.other", "twin-198-51-100-8"),
        ("own", "own-198-51-100-9"),
        ("own-198-51-100-9", "own-198-51-100-9-198-51-100-10"),
        (&long, &long[..59]),
    ];
    let lines = (2..).zip(cases).map(|(host, (_, word))| format!("198.51.100.{host} {word}-rct\n"));
    let printed = Node::new().run_on("hosts", &cluster_of(cases.map(|it| it.0))).ok();
    assert_eq!(printed, OWN.to_owned() + &String::from_iter(lines));
}

#[test]
fn the_suffix_can_be_chosen_but_stays_in_the_word() {
    let run = |suffix| Node::new().run_on(&format!("hosts --suffix {suffix}"), &cluster_of(["b"]));
    assert!(run("-ib.test").ok().ends_with("198.51.100.2 b-ib.test\n"));
    run("#x").fails(64, "letters, digits");
}

#[test]
fn a_file_keeps_its_other_lines() {
    let node = Node::new();
    let write = |status: &Status| node.run_on("hosts --output link", status);
    let text = || fs::read_to_string(node.path("hosts")).unwrap();
    let block = |peer| {
        let line = format!("198.51.100.2 {peer}-rct\n");
        format!("# BEGIN rctun hosts rct0\n{OWN}{line}# END rctun hosts rct0\n")
    };
    fs::write(node.path("hosts"), "127.0.0.1 localhost").unwrap();
    std::os::unix::fs::symlink("hosts", node.path("link")).unwrap();
    write(&cluster_of(["b", "longer"])).ok();
    fs::write(node.path("hosts"), text() + "192.0.2.9 later\n").unwrap();
    write(&cluster_of(["c"])).ok();
    let expected = format!("127.0.0.1 localhost\n{}192.0.2.9 later\n", block("c"));
    assert_eq!(text(), expected);

    let mut searching = cluster_of([""; 0]);
    searching.cluster.as_mut().unwrap().searching = true;
    write(&searching).fails(75, "stays as it is");
    assert_eq!(text(), expected);
    fs::write(node.path("hosts"), expected.replace("# END", "# FIN")).unwrap();
    write(&cluster_of(["c"])).fails(73, "or neither");
}
