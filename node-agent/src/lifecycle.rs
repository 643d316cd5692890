//! What a sandbox in each state does with each request. There is no I/O here.

use coppice_proto::{Code, node::State};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Start,
    Snapshot,
    Pause,
    Resume,
    Rewind,
    /// Exec, files and the like.
    Call,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// Do it. If that succeeds the sandbox is in this state.
    Accept(State),
    AlreadyDone,
    Refuse(Code),
}

/// Delete is not an action: it works in every state, and does not wait its turn.
pub fn decide(state: State, action: Action) -> Verdict {
    match (state, action) {
        (State::Starting, Action::Start) => Verdict::Accept(State::Running),
        (State::Starting, _) => Verdict::Refuse(Code::SandboxStarting),
        (_, Action::Rewind) => Verdict::Accept(State::Running),
        (State::Lost, _) => Verdict::Refuse(Code::SandboxLost),
        (State::Failed, _) => Verdict::Refuse(Code::SandboxFailed),
        (State::Running, Action::Snapshot | Action::Call) => Verdict::Accept(State::Running),
        (State::Running, Action::Pause) => Verdict::Accept(State::Paused),
        (State::Running, Action::Start | Action::Resume) => Verdict::AlreadyDone,
        (State::Paused, Action::Resume) => Verdict::Accept(State::Running),
        // A paused sandbox is its snapshot.
        (State::Paused, Action::Start | Action::Snapshot | Action::Pause) => Verdict::AlreadyDone,
        (State::Paused, Action::Call) => Verdict::Refuse(Code::SandboxPaused),
    }
}

/// The state after an accepted action fails. Each but the first start leaves the sandbox as it was.
pub fn after_failure(state: State) -> State {
    if state == State::Starting { State::Failed } else { state }
}

/// The state after the VM ends by itself: `lost` if the platform is at fault, `failed` if the guest is.
pub fn after_crash(cause: Code) -> State {
    if cause.http_status() >= 500 { State::Lost } else { State::Failed }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{
        collection::vec,
        prelude::*,
        sample::select,
        test_runner::{Config, RngSeed},
    };

    #[derive(Clone, Copy, Debug)]
    enum Event {
        Request { action: Action, succeeds: bool },
        Crash(Code),
    }

    /// What exists, whatever the state is called.
    #[derive(Debug, Default)]
    struct Model {
        tried_to_start: bool,
        vm: bool,
        /// A snapshot holds all that the sandbox was.
        parked: bool,
    }

    impl Model {
        fn is_possible(&self, action: Action) -> bool {
            match action {
                Action::Start => !self.tried_to_start,
                Action::Snapshot | Action::Pause | Action::Call => self.vm,
                Action::Resume => self.parked,
                Action::Rewind => self.tried_to_start,
            }
        }

        fn is_fulfilled(&self, action: Action) -> bool {
            match action {
                Action::Start => self.vm || self.parked,
                Action::Snapshot | Action::Pause => self.parked,
                Action::Resume => self.vm,
                Action::Rewind | Action::Call => false,
            }
        }
    }

    fn event() -> impl Strategy<Value = Event> {
        let actions =
            [Action::Start, Action::Snapshot, Action::Pause, Action::Resume, Action::Rewind, Action::Call];
        let request = (select(actions.to_vec()), prop::bool::weighted(0.8));
        prop_oneof![
            8 => request.prop_map(|(action, succeeds)| Event::Request { action, succeeds }),
            1 => select(vec![Code::VmmDied, Code::PagerDied, Code::GuestPanicked]).prop_map(Event::Crash),
        ]
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_state_always_tells_what_exists(events in vec(event(), 0..60)) {
            let (mut state, mut model) = (State::Starting, Model::default());
            for event in events {
                match event {
                    Event::Crash(cause) if model.vm => {
                        (state, model.vm) = (after_crash(cause), false);
                        prop_assert_eq!(state == State::Failed, cause == Code::GuestPanicked);
                    }
                    Event::Crash(_) => {}
                    Event::Request { action, succeeds } => match decide(state, action) {
                        Verdict::Accept(next) => {
                            prop_assert!(model.is_possible(action));
                            model.tried_to_start = true;
                            if succeeds {
                                (model.vm, model.parked) = (action != Action::Pause, action == Action::Pause);
                            }
                            state = if succeeds { next } else { after_failure(state) };
                        }
                        Verdict::AlreadyDone => prop_assert!(model.is_fulfilled(action)),
                        Verdict::Refuse(_) => prop_assert!(!model.is_possible(action) && !model.is_fulfilled(action)),
                    },
                }
                prop_assert_eq!((state == State::Running, state == State::Paused), (model.vm, model.parked));
                prop_assert_eq!(state == State::Starting, !model.tried_to_start);
            }
        }
    }
}
