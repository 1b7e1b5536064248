//! Generates bindings to the system's libibverbs and librdmacm.

use std::path::PathBuf;
use std::process::exit;
use std::{env, panic};

const HEADERS: &str = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n\
                       #include <rdma/rdma_cma_abi.h>\n";

const FUNCTIONS: &[&str] = &[
    "ibv_(get|free)_device_list",
    "ibv_(open|close)_device",
    "ibv_query_(device|port)",
    "ibv_(get|ack)_async_event",
    "ibv_(alloc|dealloc)_pd",
    "ibv_(reg_mr_iova2|dereg_mr)",
    "ibv_(create|destroy)_(comp_channel|cq)",
    "ibv_(get_cq_event|ack_cq_events)",
    "ibv_(create|modify|destroy)_qp",
    "ibv_(wc_status|event_type)_str",
    "rdma_(create|destroy)_(event_channel|id)",
    "rdma_(get|ack)_cm_event",
    "rdma_(bind_addr|listen|resolve_addr|resolve_route|set_option|init_qp_attr|create_qp)",
    "rdma_(connect|accept|reject|notify|disconnect)",
];

/// What no function's signature leads to.
const TYPES: &str = "verbs_context|ib_uverbs_query_port_flags|ibv_(access_flags|send_flags|wc_flags|qp_attr_mask|cq_attr_mask)|\
                     ucma_abi_(create_id|set_option|resolve_ip|resolve_route|get_event|event_resp|query|query_route_resp)";
const CONSTANTS: &str = "RDMA_OPTION_.*|IBV_LINK_LAYER_.*|UCMA_CMD_.*";

/// The newest function in use, which came with rdma-core 28.
const NEWEST: &str = "fn ibv_reg_mr_iova2";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=rdmacm");
    // A test runs this program on headers that are too old.
    let program = env::current_exe().expect("a running program has a path");
    println!("cargo::rustc-env=RCTUN_BUILD_SCRIPT={}", program.display());

    // bindgen panics when it finds no libclang.
    let bindings = match panic::catch_unwind(generate) {
        Ok(Ok(bindings)) => bindings,
        Ok(Err(error)) => fail(
            &format!("cannot read the rdma-core headers: {}", error.to_string().trim()),
            "libibverbs-dev librdmacm-dev",
            "rdma-core-devel",
        ),
        Err(_) => fail("cannot run bindgen, which needs libclang", "libclang-dev", "clang-devel"),
    };
    if !bindings.to_string().contains(NEWEST) {
        let problem = "the rdma-core headers are too old: rctun needs version 28 or later";
        fail(problem, "libibverbs-dev librdmacm-dev", "rdma-core-devel");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindings.write_to_file(out.join("rdma.rs")).expect("OUT_DIR is writable");
}

fn generate() -> Result<bindgen::Bindings, bindgen::BindgenError> {
    bindgen::builder()
        .header_contents("rdma.h", HEADERS)
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(TYPES)
        .allowlist_var(CONSTANTS)
        // A newer library may return a value that these headers lack, which a Rust enum cannot hold.
        .default_enum_style(bindgen::EnumVariation::Consts)
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .generate()
}

fn fail(problem: &str, debian: &str, fedora: &str) -> ! {
    eprintln!("\n{problem}");
    eprintln!("  on Debian or Ubuntu: apt install {debian}");
    eprintln!("  on Fedora or RHEL:   dnf install {fedora}");
    exit(1)
}
