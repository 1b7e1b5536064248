//! A guest as a node of Kubernetes. Podman runs the pod of a DaemonSet, and this does the parts of a
//! kubelet's work that podman leaves out or does otherwise: the volumes of the ConfigMap and the
//! Secret, the host's name, the probes, and the grace period.

use anyhow::{Context, Result, ensure};
use rctun_lab::{Host, Output, PATIENCE};
use serde_json::{Value, json};

const VOLUMES: &str = "/run/volumes";
const PROBES: [&str; 3] = ["startupProbe", "readinessProbe", "livenessProbe"];

/// The object of this `kind` in a file of manifests.
pub fn object(manifests: &str, kind: &str) -> Result<Value> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(manifests)?;
    objects.into_iter().find(|it| it["kind"] == kind).with_context(|| format!("no {kind}"))
}

/// Podman is slow in an emulated guest. The limit on locked memory is that of a usual runtime.
pub fn podman(host: &Host, arguments: &str) -> Result<Output> {
    host.try_run(&format!("ulimit -l 8192; podman {arguments}"), 5 * PATIENCE)
}

/// The same, where it must succeed. Gives its standard output.
pub fn run_podman(host: &Host, arguments: &str) -> Result<String> {
    let output = podman(host, arguments)?;
    ensure!(output.success(), "`podman {arguments}` on {}: {output}", host.name());
    Ok(output.stdout)
}

/// The pod that a DaemonSet gives one host.
pub struct Pod<'a> {
    pub host: &'a Host,
    name: String,
    spec: Value,
}

impl<'a> Pod<'a> {
    pub fn new(host: &'a Host, manifests: &str) -> Result<Self> {
        let set = object(manifests, "DaemonSet")?;
        let name = set["metadata"]["name"].as_str().context("no name")?.into();
        Ok(Self { host, name, spec: set["spec"]["template"]["spec"].clone() })
    }

    /// Fills the volume of the ConfigMap or Secret `object`. As under a kubelet, each file is a link
    /// through `..data`, which changes in one step.
    pub fn project(&self, object: &Value) -> Result<()> {
        let (source, name, files) = match object["kind"] == "Secret" {
            true => ("secret", "secretName", "stringData"),
            false => ("configMap", "name", "data"),
        };
        let volume = items(&self.spec["volumes"])
            .find(|it| it[source][name] == object["metadata"]["name"])
            .with_context(|| format!("no volume takes the {source}"))?;
        let mode = volume[source]["defaultMode"].as_u64().unwrap_or(0o644);
        let group = self.spec["securityContext"]["fsGroup"].as_u64().unwrap_or(0);
        let folder = folder_of(volume)?;
        for (file, text) in object[files].as_object().context("no files")? {
            self.host.put(&format!("{folder}/..new/{file}"), text.as_str().context("no text")?)?;
        }
        let script = format!(
            "cd {folder}; chmod {mode:o} ..new/*; chgrp {group} ..new/*
             version=..$(date +%s%N); mv ..new $version; ln -s $version ..next; mv -T ..next ..data
             ln -sf ..data/* ."
        );
        self.host.run(&script).map(drop)
    }

    pub fn start(&self) -> Result<()> {
        let mut spec = self.spec.clone();
        spec["hostname"] = self.host.name().into();
        // A crash is to fail the test. Podman would also restart an init container that has succeeded.
        spec["restartPolicy"] = "Never".into();
        for volume in spec["volumes"].as_array_mut().context("no volumes")? {
            if volume["configMap"].is_object() || volume["secret"].is_object() {
                *volume = json!({"name": volume["name"], "hostPath": {"path": folder_of(volume)?}});
            }
        }
        for container in spec["containers"].as_array_mut().context("no containers")? {
            let fields = container.as_object_mut().context("not a container")?;
            // Podman would try to publish the ports, which on the host's network only have names.
            fields.retain(|field, _| field != "ports" && !PROBES.contains(&field.as_str()));
        }
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self.name}, "spec": spec});
        self.host.put("/run/pod.json", pod.to_string())?;
        run_podman(self.host, "kube play /run/pod.json").map(drop)
    }

    /// Every container must end at SIGTERM: one that waits to be killed delays the next pod.
    pub fn delete(&self) -> Result<()> {
        let names = items(&self.spec["containers"]).filter_map(|it| it["name"].as_str());
        let names = String::from_iter(names.map(|it| format!(" {}-{it}", self.name)));
        // The pod's own grace period is too short for a busy guest.
        run_podman(self.host, &format!("stop --time {}{names}", PATIENCE.as_secs()))?;
        let codes = run_podman(self.host, &format!("wait{names}"))?;
        ensure!(!codes.contains("137"), "one of{names} had to be killed: {codes}");
        run_podman(self.host, &format!("pod rm --force {}", self.name)).map(drop)
    }

    pub fn exec(&self, container: &str, command: &str) -> Result<Output> {
        podman(self.host, &format!("exec {}-{container} {command}", self.name))
    }

    /// The host's number for the main process of `container`.
    pub fn pid(&self, container: &str) -> Result<u32> {
        let inspect = format!("inspect --format '{{{{.State.Pid}}}}' {}-{container}", self.name);
        Ok(run_podman(self.host, &inspect)?.trim().parse()?)
    }

    /// The number of the port that a container declares under `name`.
    pub fn port(&self, name: &str) -> Result<u64> {
        let mut ports = items(&self.spec["containers"]).flat_map(|it| items(&it["ports"]));
        let port = ports.find(|it| it["name"] == name).and_then(|it| it["containerPort"].as_u64());
        port.with_context(|| format!("no port is named {name}"))
    }

    /// Runs each probe of each container once.
    pub fn probe(&self) -> Result<Vec<Output>> {
        let mut outputs = Vec::new();
        for container in items(&self.spec["containers"]) {
            for probe in PROBES.iter().filter_map(|&it| container.get(it)) {
                let words: Vec<String> = serde_json::from_value(probe["exec"]["command"].clone())?;
                let name = container["name"].as_str().context("no name")?;
                outputs.push(self.exec(name, &words.join(" "))?);
            }
        }
        ensure!(!outputs.is_empty(), "the pod has no probe");
        Ok(outputs)
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn folder_of(volume: &Value) -> Result<String> {
    Ok(format!("{VOLUMES}/{}", volume["name"].as_str().context("a volume has no name")?))
}
