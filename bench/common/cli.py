"""The command line shared by the benchmarks.

A section is a function that takes the parsed options and yields the rows of one table.
"""

import argparse
from pathlib import Path

from bench.common.environment import configure_environment
from bench.common.tables import print_table


def make_parser(description, sections=None, default_sections=()):
    """Return a parser that, if `sections` is given, takes any of its keys as arguments.

    If `default_sections` is empty, the default is to run all of them.
    """
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if sections:
        parser.add_argument(
            "sections",
            nargs="*",
            choices=sections,
            metavar="SECTION",
            default=default_sections,
            help=f"the sections to run (default: {' '.join(default_sections) or 'all'})",
        )
    return parser


def add_threads_option(parser):
    parser.add_argument(
        "--threads",
        type=parse_positive_integer,
        default=1,
        metavar="N",
        help="the number of threads of gqda and of each peer (default: 1)",
    )


def add_data_option(parser, required=False):
    parser.add_argument(
        "--data",
        type=parse_directory,
        required=required,
        dest="data_directory",
        metavar="DIRECTORY",
        help="a directory of NAME.npz files, each with arrays X and y",
    )


def add_datasets_option(parser, default_names):
    """Add --datasets. `default_names` describes its default in the help text."""
    parser.add_argument(
        "--datasets",
        nargs="+",
        metavar="NAME",
        help=f"the data sets to read from --data (default: {default_names})",
    )


def parse_positive_integer(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_directory(text):
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"expected an existing directory, got {text!r}")
    return Path(text)


def check_datasets(parser, data_directory, names):
    """Exit with a usage error unless `data_directory` has a file for each of `names`."""
    if data_directory is None:
        parser.error(f"--data is required to read {', '.join(names)}")
    missing_files = [
        f"{name}.npz" for name in names if not (data_directory / f"{name}.npz").is_file()
    ]
    if missing_files:
        parser.error(f"--data {data_directory} does not contain {', '.join(missing_files)}")


def select_sections(parser, options, sections, data_sections):
    """Return the names of the requested sections, by default all `sections` that can run.

    Those named in `data_sections` require --data.
    """
    unavailable = () if options.data_directory else data_sections
    for name in options.sections:
        if name in unavailable:
            parser.error(f"section {name} requires --data")
    if options.sections:
        return options.sections
    if unavailable:
        print(f"Skipping {', '.join(unavailable)}: --data was not given.")
    return [name for name in sections if name not in unavailable]


def run_sections(sections, options):
    """Configure the environment, and print the tables in `options.sections`, by default all."""
    configure_environment(getattr(options, "threads", 1))
    for name in options.sections or sections:
        print_table(name, sections[name](options))
