"""The messages between a worker and its supervisor, and what each side makes of bad ones."""

import asyncio
import pickle
import random
import socket
import threading
import time

import pytest

from headrace import wire
from headrace.config import EngineConfig
from headrace.engine import process
from headrace.errors import UserError
from headrace.workers import Supervisor, Worker, WorkerProcess
from headrace.workers.protocol import Failure, Heartbeat, Start

NOISE = {
    "pickle": pickle.dumps(process.Ping()),
    "random": random.Random(0).randbytes(999),
    "empty": b"",
    "deep": b"\x91" * 10**5,
    "another type": wire.pack(Start(EngineConfig(model="any")))[4:],
}


def framed(body):
    return len(body).to_bytes(4, "little") + body


def next_reply(channel):
    while isinstance(message := channel.receive(), Heartbeat):
        pass
    return message


def first_failure(act, **options):
    """What a supervisor reports after `act(supervisor, ends)`, where `ends` are two workers' sockets."""

    async def supervise():
        failure = asyncio.get_running_loop().create_future()
        defaults = {"on_reply": lambda *_: None, "reply_timeout": 60, "stuck_cause": "stuck"}
        supervisor = Supervisor(replies=process.Ping, on_failure=failure.set_result, **defaults | options)
        pairs = [socket.socketpair() for _ in range(2)]
        for index, (ours, _) in enumerate(pairs):
            await supervisor.add(f"rank {index}", ours, process=None)
        try:
            await act(supervisor, [theirs for _, theirs in pairs])
            return await asyncio.wait_for(failure, 60)
        finally:
            supervisor.close()
            for _, theirs in pairs:
                theirs.close()

    return asyncio.run(supervise())


def test_messages_survive_any_cut_and_an_oversized_one_is_not_read():
    messages = [process.Abort([1, 2]), process.Ping(), process.Abort([])]
    data = b"".join(map(wire.pack, messages))
    for cut in range(len(data)):
        unpacker = wire.Unpacker(process.Command)
        assert unpacker.feed(data[:cut]) + unpacker.feed(data[cut:]) == messages
    with pytest.raises(ConnectionError, match="limit"):
        unpacker.feed(b"\xff" * 4)


def test_a_poll_waits_for_a_message_that_is_larger_than_the_socket_but_not_for_one_that_has_not_begun():
    message = process.Abort([2**30] * 2**19)
    packed = wire.pack(message)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = wire.Channel(ours, process.Command)
        deadline = time.monotonic() + 3600
        assert not channel.poll(deadline)
        theirs.sendall(packed[:100])
        assert not channel.poll()
        threading.Timer(0.01, theirs.sendall, [packed[100:]]).start()
        assert channel.poll(deadline) and channel.receive() == message


@pytest.mark.parametrize("noise", NOISE)
def test_a_malformed_reply_is_a_failure(noise):
    async def act(_, ends):
        ends[1].sendall(framed(NOISE[noise]))

    assert first_failure(act).cause.startswith("rank 1 broke the protocol: a message is malformed")


def test_a_reply_that_cannot_be_handled_is_a_failure():
    async def act(_, ends):
        ends[0].sendall(wire.pack(process.Ping()))

    assert first_failure(act, on_reply=lambda *_: {}["lost"]) == Failure("KeyError: 'lost'")


def test_a_silent_death_is_named_before_the_errors_that_it_causes():
    async def act(_, ends):
        ends[0].sendall(wire.pack(Failure("a collective failed")))
        ends[1].close()

    assert first_failure(act).cause.startswith("rank 1 has gone")


@pytest.mark.slow
def test_heartbeats_do_not_stand_in_for_a_reply():
    async def act(supervisor, ends):
        for end in ends:
            Worker(end, process.Command)
        supervisor.expects_reply = True

    assert first_failure(act, reply_timeout=2.5) == Failure("stuck")


@pytest.mark.slow
def test_a_pause_of_the_supervisor_counts_against_no_worker():
    async def act(supervisor, ends):
        supervisor.expects_reply = True
        time.sleep(2.5)
        await asyncio.sleep(0.01)  # The tick that is overdue comes before any heartbeat.
        ends[0].sendall(wire.pack(Failure("the last word", is_user_error=True)))

    assert first_failure(act, reply_timeout=2, heartbeat_timeout=2).cause == "the last word"


@pytest.mark.parametrize(
    "error, failure",
    [
        (UserError("a bad option"), Failure("a bad option", is_user_error=True)),
        (ValueError("a bug"), Failure("ValueError: a bug")),
        (ConnectionError("a download"), Failure("ConnectionError: a download")),
    ],
)
def test_only_a_user_error_is_reported_as_the_users_and_without_a_traceback(error, failure, caplog):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with pytest.raises(SystemExit, match="1"), Worker(theirs, process.Command).reporting_failure():
            raise error
        assert next_reply(wire.Channel(ours, Failure | Heartbeat)) == failure
    assert ("Traceback" in caplog.text) != failure.is_user_error
    assert isinstance(failure.as_exception(), UserError) == failure.is_user_error


@pytest.mark.slow
def test_a_flood_of_commands_does_not_stop_the_steps():
    class SlowToAbort:
        max_model_len = num_pages = 0
        handoff_address = None
        has_work = False
        stats = process.SchedulerStats()

        def describe(self):
            return ""

        def idle(self, connection):
            connection.shutdown(socket.SHUT_RDWR)

        def abort(self, _):
            time.sleep(process._MAX_COMMANDS_S + 0.01)

        def step(self):
            return []

    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(wire.pack(process.Abort([0])) * 5)
        with pytest.raises(wire.ChannelClosed):
            process._serve(SlowToAbort(), Worker(theirs, process.Command))
        replies = wire.Unpacker(process.Reply | Heartbeat).feed(ours.makefile("rb").read())
    assert sum(isinstance(reply, process.Report) for reply in replies) == 1 + 5


@pytest.mark.slow
def test_an_engine_that_is_sent_a_pickle_says_so_and_exits(chat_model):
    engine = WorkerProcess("support.scripted_engine:run")
    try:
        channel = wire.Channel(engine.connection, process.Reply | Heartbeat | Failure)
        channel.send(Start(EngineConfig(model=str(chat_model[0]))))
        assert isinstance(next_reply(channel), process.Ready)
        assert isinstance(next_reply(channel), process.Report)
        engine.connection.sendall(framed(NOISE["pickle"]))
        failure = next_reply(channel)
        assert "malformed" in failure.cause and not failure.is_user_error
        assert engine.cause_of_exit(timeout=60) == "exited with status 1"
    finally:
        engine.kill()
