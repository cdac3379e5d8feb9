"""The data folder: making it, and the checkpoint and budget that it is tied to."""

from contextlib import suppress
from dataclasses import replace

from tfmcache.errors import InputError
from tfmcache.server import database
from tfmcache.server.entries import Damage, Event
from tfmcache.server.settings import Settings
from tfmcache.server.store import Store
from tfmcache.serving.pool import StreamPool
from tfmcache.serving.setup import Setup, find_checkpoint, open_checkpoint

FINGERPRINT_DIGITS = 16
FIXED = ("shards", "fingerprint", "budget")  # what a store was made with, and must be opened with


def prepare_folder(settings: Settings) -> Settings:
    """Only a folder with no shard at all is new, so that a lost shard is not taken for an empty one."""
    settings = replace(settings, data=settings.data.expanduser().resolve())
    paths = [settings.shard_path(index) for index in range(settings.shards)]
    if not any(settings.data.glob("shard-*.*")):
        Setup.load(settings.checkpoint, settings.budget, "cpu")  # a mistyped option leaves nothing behind
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in paths:
            database.rebuild(path)
    for path in paths:
        if not path.exists() and not settings.salvage:
            raise InputError(
                f"{path} is missing. If the folder was made with fewer --shards, go back to that; "
                "if not, restore it from a backup, or use --salvage"
            )
    return settings


def open_pool(settings: Settings, store: Store) -> StreamPool:
    """With the store's own checkpoint and budget, unless the settings upgrade it to others."""
    made, checkpoint, budget = store.made_with, settings.checkpoint, settings.budget
    if made and not (all(isinstance(made.get(key), str) for key in FIXED) and made["budget"].isdecimal()):
        if not settings.salvage:
            raise InputError(
                f"{store.path} has damaged settings: use --salvage, with its --checkpoint and --budget"
            )
        made = {}
    if made and not settings.upgrade:
        checkpoint, budget = checkpoint or _own_checkpoint(store), budget or int(made["budget"])
    pool = StreamPool(checkpoint, budget, settings.device)
    pool.refuses_fractions = False  # a log may hold them
    wanted = {
        "shards": str(settings.shards),
        "fingerprint": pool.setup.checkpoint.fingerprint[:FINGERPRINT_DIGITS],
        "budget": str(pool.setup.budget),
        "checkpoint": pool.setup.checkpoint.name,
    }
    changed = [key for key in FIXED if made and made[key] != wanted[key]]
    if changed and (changed[0] == "shards" or not settings.upgrade):
        key = changed[0]
        option = "--checkpoint of fingerprint" if key == "fingerprint" else f"--{key}"
        advice = "go back to that" if key == "shards" else "leave the option out, or add --upgrade"
        raise InputError(f"{store.path} was made with {option} {made[key]}, not {wanted[key]}; {advice}")
    if made != wanted:
        if changed:
            print(f"Upgrading {len(store):,} streams in {store.path}", flush=True)
            for _ in store.check_all():  # a bad page would spoil the transaction
                pass
        with database.transaction(store.db):  # one for all, so that a crash leaves the shard as it was
            for name in store if changed else ():
                with suppress(Damage):  # it stays damaged
                    _relearn(name, store, pool)
            store.db.execute("DELETE FROM made_with")
            store.db.executemany("INSERT INTO made_with VALUES (?, ?)", wanted.items())
    return pool


def _own_checkpoint(store: Store) -> str:
    """By its fingerprint, since a later release may ship other weights under the same name."""
    made = store.made_with
    source = find_checkpoint(made.get("checkpoint", "default"), made["fingerprint"])
    with suppress(InputError):
        if open_checkpoint(source).fingerprint.startswith(made["fingerprint"]):
            return source
    raise InputError(
        f"{store.path} was made with the checkpoint {made.get('checkpoint', '')} ({made['fingerprint']}), "
        "which is not here: name its file with --checkpoint, or move to another with --upgrade"
    )


def _relearn(name: str, store: Store, pool: StreamPool) -> None:
    profile = store.find(name)
    snapshot, saved = store.entries.read_snapshot(profile.uid)
    try:
        pool.open(name, snapshot, relearn=snapshot is not None)
        for number in range(saved, profile.logged):
            event = Event(*store.entries.get("log", profile.uid, number + 1))
            if event.label is None:
                pool.predict([name], [event.features], [event.gap])
            else:
                pool.learn([name], [event.features], [event.label])
    except InputError as error:
        raise InputError(f"{store.path} was not upgraded, because of the stream {name!r}: {error}") from None
    if snapshot:
        store.entries.write_snapshot(profile.uid, pool.snapshot(name), profile.logged)
    pool.close(name)
