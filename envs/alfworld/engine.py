"""Playing a game: Fast Downward applies the rules and TextWorld's grammar writes the text.

TextWorld's `PddlEnv` joins the same two parts, but translates the game twice at every load and every reset,
words every command anew at every step, and needs a 34 MB copy of the library for each instance.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import fast_downward
from textworld.envs.pddl.logic import GameLogic as Grammar
from textworld.generator.game import EntityInfo
from textworld.logic import GameLogic, Placeholder, Proposition, State, Type, Variable

from ...common.errors import InputError
from .files import read_game
from .grounding import ground
from .oracle import Fact, Move, read_problem

_TASK_SENTENCE = re.compile(r'(?<="Your task is to: )[^"\\#{}\[\]]*(?=")')
_ANY_TASK = "UNKNOWN GOAL"
_PLAIN_TEMPLATE = re.compile(r"(?:[a-z /]|{[a-z]+})*")
_ATOM = re.compile(r"(Negated)?Atom ([^(]+)\((.*)\)")


class Operator(NamedTuple):
    """An action with its arguments filled in."""

    action: str
    arguments: tuple[str, ...]
    id: int
    effects: int


class Game:
    """What every playthrough of one game shares."""

    def __init__(self, path: Path) -> None:
        file = read_game(path)
        self._grounding = grounding = ground(file)
        self.sas = grounding.sas.encode()
        self.names = grounding.names
        self.goal = read_problem(file.problem)[1]
        # Games differ in this one sentence, so without it they share a parsed grammar.
        self._task = "".join(_TASK_SENTENCE.findall(file.grammar)[:1])
        try:
            self._grammar = _parsed(_TASK_SENTENCE.sub(_ANY_TASK, file.grammar, count=1))
        except Exception as error:  # TextWorld lets those of three parsers through
            raise InputError(f"{path}: its grammar can't be read ({error}). Delete this game.") from error
        self._things = {
            thing: _entity(thing, grounding.types[thing], name) for thing, name in self.names.items()
        }
        self._commands: dict[tuple[str, ...], str] = {}
        logic = GameLogic()
        for name, supertypes in grounding.supertypes.items():
            logic.types.add(Type(name, supertypes))
        self.start = State(logic, [self.proposition(*fact) for fact in grounding.facts])

    @cached_property
    def intro(self) -> str:
        return self._derive("#intro#", self.start, {}).replace(_ANY_TASK, self._task)

    def proposition(self, predicate: str, *things: str) -> Proposition:
        arguments = [Variable(thing, self._grounding.types[thing]) for thing in things]
        # Calling the class would keep the proposition for the life of the process: about 1 MB a game.
        return type.__call__(Proposition, predicate, arguments)

    def command(self, operator: Operator) -> str:
        """A command's wording depends only on the things that its template mentions."""
        template = self._grammar.actions[operator.action].template
        parameters = self._grounding.parameters[operator.action]
        things = {name: thing for (name, _), thing in zip(parameters, operator.arguments, strict=False)}
        if _PLAIN_TEMPLATE.fullmatch(template):
            return template.format_map({name: self.names.get(thing) for name, thing in things.items()})
        key = (operator.action, *(thing for name, thing in things.items() if name in _words(template)))
        if key not in self._commands:
            self._commands[key] = self._derive(template, self.start, self._mapping(operator))
        return self._commands[key]

    def feedback(self, operator: Operator, state: State) -> str:
        rule = self._grammar.actions[operator.action].feedback_rule
        return self._derive(rule, state, self._mapping(operator))

    def _mapping(self, operator: Operator) -> dict[Placeholder, Variable]:
        pairs = zip(self._grounding.parameters[operator.action], operator.arguments, strict=False)
        return {Placeholder(name, kind): Variable(thing, kind) for (name, kind), thing in pairs}

    def _derive(self, rule: str, state: State, mapping: dict[Placeholder, Variable]) -> str:
        context = {
            "state": state,
            "facts": (),
            "mapping": _Bindings(mapping),
            "variables": _Bindings({slot.name: self._things[thing.name] for slot, thing in mapping.items()}),
            "entity_infos": self._things,
        }
        return self._grammar.grammar.derive(rule, context)


class _Bindings(dict[Any, Any]):
    """The grammar deep-copies its bindings at every symbol, though it never changes the things bound."""

    def __deepcopy__(self, memo: object) -> "_Bindings":
        return _Bindings(self)


class Playthrough:
    def __init__(self, path: Path) -> None:
        self._history: list[int] = []
        with _FAST_DOWNWARD.lock:
            self.game = _load_game(path, path.stat().st_mtime_ns)
            self.text = self.game.intro
            self._state = self.game.start.copy()
            self._look_around()

    @property
    def facts(self) -> Iterator[Fact]:
        return ((fact.name, *fact.names) for fact in self._state.facts)

    def command_for(self, move: Move) -> str | None:
        for command, operator in self.commands.items():
            if operator.action == move.action and set(move.things) <= set(operator.arguments):
                return command
        return None

    def play(self, command: str) -> None:
        operator = self.commands.get(command)
        if operator is None:
            self.text = "Nothing happens."
            return
        with _FAST_DOWNWARD.at(self.game, self._history) as library:
            effects = (fast_downward.Atom * operator.effects)()
            library.apply_operator(operator.id, effects)
            self._history.append(operator.id)
            for effect in effects:
                self._note(effect.name)
            self.text = self.game.feedback(operator, self._state)
            self._look_around()

    def _note(self, effect: str) -> None:
        negated, predicate, things = _ATOM.findall(effect)[0]
        fact, denial = (
            self.game.proposition(name, *things.split(", ")) for name in (predicate, f"not_{predicate}")
        )
        old, new = (fact, denial) if negated else (denial, fact)
        if self._state.is_fact(old):
            self._state.remove_fact(old)
        self._state.add_fact(new)

    def _look_around(self) -> None:
        with _FAST_DOWNWARD.at(self.game, self._history) as library:
            found = (fast_downward.Operator * library.get_applicable_operators_count())()
            library.get_applicable_operators(found)
            self.won: bool = library.check_goal()
            commands: dict[str, Operator] = {}
            for each in found:
                action, *arguments = each.name.split()
                operator = Operator(action, tuple(arguments), each.id, each.nb_effect_atoms)
                commands.setdefault(self.game.command(operator), operator)
        self.commands = dict(sorted(commands.items()))


class _Library:
    """Fast Downward holds one game in one state, so episodes take turns. A switch costs 1 to 3 ms."""

    def __init__(self) -> None:
        self.lock = RLock()  # also covers TextWorld's parsers, which are global
        self._library = fast_downward.load_lib()
        self._history: list[int] | None = None

    @contextmanager
    def at(self, game: Game, history: list[int]) -> Iterator[Any]:
        with self.lock:
            if self._history is not history:
                self._history = None
                self._library.load_sas(game.sas)
                for operator_id in history:
                    self._library.apply_operator(operator_id, None)
                self._history = history
            yield self._library


_FAST_DOWNWARD = _Library()


@lru_cache(maxsize=16)
def _load_game(path: Path, _modified: int) -> Game:
    return Game(path)


@lru_cache(maxsize=4)
def _parsed(grammar: str) -> Any:
    return Grammar(domain="", grammar=grammar)


@cache
def _words(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))


def _entity(thing: str, kind: str, name: str) -> EntityInfo:
    entity: Any = EntityInfo(thing, kind)
    entity.name, entity.definite, entity.indefinite = name, "the", "a"
    return entity
