//! Writes to standard error what a software device would ignore: service levels, completion vectors,
//! and the options of Enhanced Connection Establishment. The card has the bits of `FAKE_CARD_OPTIONS`.
//! A device fails to open while the working directory has a file `NAME.fails`.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Mutex;

const VENDOR: u32 = 0x15b3;
const STATE_INIT: u32 = 1;
const STATE_RTR: u32 = 2;
/// The offset of `ah_attr.sl` in `struct ibv_qp_attr`, which starts with the state.
const SERVICE_LEVEL: usize = 82;

/// The options that each queue pair has been given, by its address.
static GIVEN: Mutex<BTreeMap<usize, u32>> = Mutex::new(BTreeMap::new());

fn options(pair: *mut c_void) -> u32 {
    let own = std::env::var("FAKE_CARD_OPTIONS").map_or(0, |bits| bits.parse().unwrap());
    own & GIVEN.lock().unwrap().get(&pair.addr()).unwrap_or(&u32::MAX)
}

/// # Safety
/// `F` must be the type of the function `name` of libibverbs.
unsafe fn real<F>(name: &CStr) -> F {
    // SAFETY: the library is loaded and has the function, whose type the caller knows.
    unsafe {
        std::mem::transmute_copy(&libc::dlvsym(
            libc::RTLD_NEXT,
            name.as_ptr(),
            c"IBVERBS_1.1".as_ptr(),
        ))
    }
}

/// # Safety
/// As for ibv_open_device(3).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_open_device(device: *mut c_void) -> *mut c_void {
    type Name = unsafe extern "C" fn(*mut c_void) -> *const c_char;
    type Real = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
    // SAFETY: the device is the caller's, and holds its name. Each thread has its own errno.
    unsafe {
        let name = CStr::from_ptr(real::<Name>(c"ibv_get_device_name")(device)).to_string_lossy();
        if std::fs::exists(format!("{name}.fails")).unwrap() {
            *libc::__errno_location() = libc::ENOMEM;
            return std::ptr::null_mut();
        }
        real::<Real>(c"ibv_open_device")(device)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_ece(pair: *mut c_void, ece: &mut [u32; 3]) -> c_int {
    *ece = [VENDOR, options(pair), 0];
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_set_ece(pair: *mut c_void, ece: &[u32; 3]) -> c_int {
    assert_eq!([ece[0], ece[2]], [VENDOR, 0]);
    GIVEN.lock().unwrap().insert(pair.addr(), ece[1]);
    0
}

/// # Safety
/// As for ibv_modify_qp(3).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(pair: *mut c_void, attr: *mut u8, mask: c_int) -> c_int {
    type Real = unsafe extern "C" fn(*mut c_void, *mut u8, c_int) -> c_int;
    // SAFETY: the caller passes a whole `struct ibv_qp_attr`, and the rest is the real function's.
    unsafe {
        let (state, level) = (attr.cast::<u32>().read_unaligned(), attr.add(SERVICE_LEVEL).read());
        if state == STATE_INIT {
            GIVEN.lock().unwrap().remove(&pair.addr());
        } else if state == STATE_RTR {
            let is_given = GIVEN.lock().unwrap().contains_key(&pair.addr());
            let options = if is_given { options(pair) } else { 0 };
            eprintln!("fake card: service level {level}, options {options}.");
        }
        real::<Real>(c"ibv_modify_qp")(pair, attr, mask)
    }
}

/// # Safety
/// As for ibv_create_cq(3).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut c_void,
    entries: c_int,
    key: *mut c_void,
    channel: *mut c_void,
    vector: c_int,
) -> *mut c_void {
    type Real =
        unsafe extern "C" fn(*mut c_void, c_int, *mut c_void, *mut c_void, c_int) -> *mut c_void;
    eprintln!("fake card: completion vector {vector}.");
    // SAFETY: the arguments are the caller's.
    unsafe { real::<Real>(c"ibv_create_cq")(context, entries, key, channel, vector) }
}
