import pytest

from gpubench.harness.command.prepare import named_variables


@pytest.mark.parametrize(
    ("line", "files", "reads"),
    [
        ("make", {"Makefile": "include $(TOP)/rules.mk", "rules.mk": "include Makefile\nN ?= 7"}, True),
        ("make -C src", {"src/Makefile": "cc -DN=$(N) a.c"}, True),
        ("./build.sh", {"build.sh": "cd src && make", "src/Makefile": "cc -DN=$(N) a.c"}, True),
        ("cmake -B b", {"CMakeLists.txt": "add_subdirectory(k)", "k/CMakeLists.txt": "set(N $ENV{N})"}, True),
        ("cmake -B b", {"CMakeLists.txt": "include(${CMAKE_SOURCE_DIR}/k.cmake)", "k.cmake": "$ENV{N}"}, True),
        ("make", {"Makefile": "cc a.c", "a.c": 'getenv("N")', "run.sh": "./a $N"}, False),
    ],
)
def test_a_build_gets_the_parameters_that_its_files_read(tmp_path, line, files, reads):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert named_variables(tmp_path, line, {"N": "1", "M": "2"}) == ({"N": "1"} if reads else {})
