"""NVRTC of one major version, with the names that CuPy gives its functions. CuPy has only one."""

import copy
import ctypes

from cysinga._backends.cuda.libraries import open_nvrtc


class Nvrtc:
    class NVRTCError(RuntimeError):
        pass

    def __init__(self, version):
        self._library = open_nvrtc(version)
        self.report = None

    def keeping_report(self):
        """One whose `report` is going to hold the PTX and the log of its one program."""
        return copy.copy(self)

    def _call(self, name, *arguments):
        if status := self._library[f"nvrtc{name}"](*arguments):
            raise self.NVRTCError(f"nvrtc{name} gave {status}")

    def _get(self, name, program):
        size = ctypes.c_size_t()
        self._call(f"Get{name}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(f"Get{name}", program, content)
        return content.raw[:-1]

    def getVersion(self):
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def createProgram(self, source, name, headers, names):
        program = ctypes.c_void_p()
        self._call(
            "CreateProgram", ctypes.byref(program), source.encode(), name.encode(), 0, None, None
        )
        return program

    def compileProgram(self, program, options):
        options = [option.encode() for option in (*options, "--ptxas-options=-v")]
        self._call(
            "CompileProgram", program, len(options), (ctypes.c_char_p * len(options))(*options)
        )
        self.report = self._get("PTX", program) + self._get("ProgramLog", program)

    def getCUBIN(self, program):
        return self._get("CUBIN", program)

    def getProgramLog(self, program):
        return self._get("ProgramLog", program).decode()

    def destroyProgram(self, program):
        self._call("DestroyProgram", ctypes.byref(program))
