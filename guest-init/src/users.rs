//! Finds users in the image's own `/etc/passwd` and `/etc/group`.

use coppice_proto::{Code, Fault};
use rustix::{
    process::{Gid, Uid},
    thread,
};
use std::{cell::RefCell, io, path::PathBuf, rc::Rc};

const FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    groups: Vec<Gid>,
    pub home: PathBuf,
    pub shell: String,
}

impl User {
    /// `spec` is a name or a number, with an optional `:group`.
    pub fn find(spec: &str) -> Result<User, Fault> {
        let Names { passwd, group } = Names::read();
        User::find_in(spec, &passwd, &group)
    }

    /// A path that is relative or starts with `~` is in the user's home.
    pub fn expand(&self, path: &str) -> PathBuf {
        let in_home = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
        self.home.join(in_home.map_or(path, |rest| rest.trim_start_matches('/')))
    }

    fn find_in(spec: &str, passwd: &str, group: &str) -> Result<User, Fault> {
        let unknown =
            |kind, name: &str| Code::UnknownUser.because(format!("no {kind} \"{name:.64}\" in the image"));
        let (name, wanted_group) =
            spec.split_once(':').map_or((spec, None), |(name, group)| (name, Some(group)));
        let listed = rows(passwd).find_map(|[login, _, uid, gid, _, home, shell]| {
            (login == name || uid == name).then_some((login, id(uid)?, id(gid)?, home, shell))
        });
        // Root and plain numbers work in an image that lists nobody.
        let unlisted = || Some((name, if name == "root" { 0 } else { id(name)? }, 0, "/", "/bin/sh"));
        let (login, uid, gid, home, shell) = listed.or_else(unlisted).ok_or_else(|| unknown("user", name))?;

        let gid = match wanted_group {
            Some(wanted) => rows(group)
                .find_map(|[name, _, gid, _]| id(gid).filter(|_| name == wanted))
                .or_else(|| id(wanted))
                .ok_or_else(|| unknown("group", wanted))?,
            None => gid,
        };
        let memberships = rows(group).filter_map(|[_, _, gid, members]| {
            id(gid).filter(|_| members.split(',').any(|member| member == login))
        });
        let groups = memberships.chain([gid]).map(Gid::from_raw).collect();
        Ok(User { name: login.into(), uid, gid, groups, home: home.into(), shell: shell.into() })
    }

    /// Makes the calling thread, and only it, this user for good. Safe between fork and exec.
    pub fn become_on_this_thread(&self) -> io::Result<()> {
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_gid(Gid::from_raw(self.gid))?;
        Ok(thread::set_thread_uid(Uid::from_raw(self.uid))?)
    }
}

/// Each file's inode, size and time of change.
type Stamps = [Option<(u64, i64, i64, u64)>; 2];

/// The user that was last found, for as long as neither file changes.
#[derive(Default)]
pub struct Remembered(RefCell<Option<(String, Stamps, Rc<User>)>>);

impl Remembered {
    pub fn find(&self, spec: &str) -> Result<Rc<User>, Fault> {
        let stamp = |path| {
            rustix::fs::stat(path).ok().map(|it| (it.st_ino, it.st_size, it.st_ctime, it.st_ctime_nsec))
        };
        let (stamps, mut last) = (FILES.map(stamp), self.0.borrow_mut());
        match &*last {
            Some((known, then, user)) if known == spec && *then == stamps => Ok(user.clone()),
            _ => Ok(last.insert((spec.into(), stamps, User::find(spec)?.into())).2.clone()),
        }
    }
}

/// The two files, as they were when they were read.
#[derive(Default)]
pub struct Names {
    passwd: String,
    group: String,
}

impl Names {
    pub fn read() -> Names {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        let [passwd, group] = FILES.map(read);
        Names { passwd, group }
    }

    pub fn user(&self, uid: u32) -> String {
        name_of::<7>(&self.passwd, uid)
    }

    pub fn group(&self, gid: u32) -> String {
        name_of::<4>(&self.group, gid)
    }
}

/// The number itself, if the file does not list it.
fn name_of<const N: usize>(text: &str, number: u32) -> String {
    rows::<N>(text)
        .find(|row| id(row[2]) == Some(number))
        .map_or_else(|| number.to_string(), |row| row[0].into())
}

fn rows<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
    text.lines().filter_map(|line| line.split(':').collect::<Vec<_>>().try_into().ok())
}

/// The kernel reads the largest id as "leave it as it is", which would leave the caller root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(spec: &str) -> Result<(u32, u32, Vec<u32>), Code> {
        let passwd = "root:x:0:0::/root:/bin/sh\nbroken\nann:x:1000:100::/home/ann:/bin/bash\n";
        let user =
            User::find_in(spec, passwd, "sudo:x:27:bob,ann\nusers:x:100:\n").map_err(|fault| fault.code)?;
        Ok((user.uid, user.gid, user.groups.iter().map(|gid| gid.as_raw()).collect()))
    }

    #[test]
    fn users_are_found_by_name_or_number() {
        assert_eq!(find("ann"), Ok((1000, 100, vec![27, 100])));
        assert_eq!(find("1000"), find("ann"));
        assert_eq!(find("ann:sudo").unwrap().1, 27);
        assert_eq!(find("4242:7"), Ok((4242, 7, vec![7])));
        for unknown in ["bob", "ann:wheel", "4294967295", ""] {
            assert_eq!(find(unknown), Err(Code::UnknownUser));
        }
    }
}
