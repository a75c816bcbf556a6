// A stand-in for NVRTC. It builds the very source and definitions that it is given for the host,
// with the inline PTX replaced, and returns the path of that library as the "cubin".
//
//   STAND_IN_NVRTC                    the version, such as 13.0
//   STAND_IN_FIND, STAND_IN_REPLACE   a change to make in the sources first
//   STAND_IN_MODULES                  the folder for what it builds
#include <dlfcn.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

struct _nvrtcProgram {
  std::map<std::string, std::string> files;
  std::string log, cubin;
};

namespace {

const int ARCHITECTURES[] = {75, 80, 86, 89, 90, 120};

std::string read(const std::filesystem::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string mutated(std::string text) {
  const char *find = getenv("STAND_IN_FIND"), *replace = getenv("STAND_IN_REPLACE");
  const size_t at = find ? text.find(find) : std::string::npos;
  return at == std::string::npos ? text : text.replace(at, strlen(find), replace);
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  sscanf(getenv("STAND_IN_NVRTC") ?: "13.0", "%d.%d", major, minor);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int* all) { return memcpy(all, ARCHITECTURES, sizeof ARCHITECTURES), NVRTC_SUCCESS; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* result, const char* source, const char*, int count,
                               const char* const* headers, const char* const* names) {
  nvrtcProgram program = *result = new _nvrtcProgram;
  for (int i = 0; i < count; i++) program->files[names[i]] = mutated(headers[i]);
  program->files.erase("ptx.cuh");
  program->files.erase("ptx_hopper.cuh");
  program->files["kernel.cpp"] =
      mutated(source) + "\nextern \"C\" const KernelInfo kernel_info = describe_kernel<KERNEL>(KERNEL);\n";
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  // The folder above this library's has the stand-in's headers.
  Dl_info library;
  dladdr(ARCHITECTURES, &library);
  const auto home = std::filesystem::canonical(library.dli_fname).parent_path().parent_path();
  const std::filesystem::path modules = getenv("STAND_IN_MODULES");
  std::string folder = modules / "building-XXXXXX", defines, architecture;
  if (!mkdtemp(folder.data())) return NVRTC_ERROR_INTERNAL_ERROR;
  for (const auto& [name, text] : program->files) std::ofstream(folder + "/" + name) << text;
  for (int i = 0; i < count; i++) {
    const std::string option = options[i];
    if (option.rfind("-D", 0) == 0) defines += option + "\n";
    if (option.rfind("--gpu-architecture=", 0) == 0) architecture = option.substr(option.find('=') + 1);
  }
  std::ofstream(folder + "/defines") << defines;
  std::ofstream(std::string(getenv("STAND_IN_FOLDER") ?: folder.c_str()) + "/compiled", std::ios::app) << "1";

  std::ofstream(folder + "/build.sh") << R"script(
    set -e; cd "$(dirname "$0")"; exec 2> log
    c++ -std=c++17 -E -P -I"$1" @defines kernel.cpp -o kernel.ii
    module=module-$(sha256sum < kernel.ii | cut -c1-32).so
    printf %s $module > name
    exec 3> ../$module.lock; flock 3
    [ -f ../$module ] && exit
    c++ -std=c++17 -O1 -fPIC -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fno-math-errno \
      -fsanitize=thread,alignment --param tsan-instrument-func-entry-exit=0 -c kernel.ii
    c++ -shared -Wl,-Bsymbolic kernel.o "$1/cuda/libcuda.so" -o module && mv module ../$module
  )script";
  const std::string script = folder + "/build.sh";
  const char* arguments[] = {"sh", script.c_str(), home.c_str(), nullptr};
  pid_t child;
  int status = 1;
  if (posix_spawnp(&child, "sh", nullptr, nullptr, (char**)arguments, environ) == 0) waitpid(child, &status, 0);

  program->log = read(folder + "/log");
  program->cubin = architecture + " " + (modules / read(folder + "/name")).string();
  std::filesystem::remove_all(folder);
  return status == 0 ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram p, size_t* size) { return *size = p->log.size() + 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram p, char* log) { return strcpy(log, p->log.c_str()), NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram p, size_t* size) { return *size = p->cubin.size() + 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram p, char* cubin) { return strcpy(cubin, p->cubin.c_str()), NVRTC_SUCCESS; }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }
