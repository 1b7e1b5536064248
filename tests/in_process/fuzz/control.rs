//! A line that a client writes to the control socket, and the configuration that it may carry.

use rctun::config::Loaded;
use rctun::daemon::socket::Request;
use serde_json::json;

use super::config::{EVERY_KEY, SMALL, files, is_within_limits};

pub fn seeds() -> Vec<Vec<u8>> {
    let stamp = json!({ "device": 1, "inode": 2, "changed": [3, 4] });
    let keyed = json!({ "files": files(EVERY_KEY), "keys": [vec![7; 32]], "key_stamp": stamp });
    let requests = [
        json!({ "request": "status", "later": [1.5, null] }),
        json!({ "request": "reload" }),
        json!({ "request": "reload", "snapshot": { "files": files(SMALL), "keys": [] } }),
        json!({ "request": "reload", "snapshot": keyed }),
    ];
    requests.map(|request| request.to_string().into()).into()
}

pub fn check(line: &[u8]) -> bool {
    let request = match Request::parse(line) {
        Ok(request) => request,
        Err(error) => {
            assert_eq!(Err(error), Request::parse(b""), "the answer must not quote the line");
            return false;
        }
    };
    let again = serde_json::to_vec(&request).unwrap();
    assert!(!again.contains(&b'\n'));
    assert_eq!(Request::parse(&again).as_ref(), Ok(&request));

    let Request::Reload { snapshot: Some(snapshot) } = request else { return true };
    let Ok(Loaded { config, keys }) = snapshot.load() else { return false };
    is_within_limits(&config);
    assert_eq!(config.interface.key_file.is_none(), keys.is_empty());
    true
}
