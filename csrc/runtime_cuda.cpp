// What Python asks about the CUDA build and a device before it launches anything.
#include "binding.h"

namespace hitfast {
namespace {

const Description problem("cuda_problem", cuda_problem);
const Description build("cuda_build", [](int) { return cuda_build(); });

}  // namespace
}  // namespace hitfast
