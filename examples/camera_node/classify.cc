// Reads YUYV frames from standard input, and prints the ImageNet class of each.
#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "resnet18.h"

static int fail(const std::string &why) {
  std::fprintf(stderr, "classify: %s\n", why.c_str());
  return 1;
}

int main(int argc, char **argv) {
  if (argc != 2) return fail("usage: classify classes.txt < frames.yuyv");
  std::ifstream file(argv[1]);
  std::vector<std::string> names;
  for (std::string line; std::getline(file, line);) names.push_back(line);
  if (names.size() != RESNET18_LOGITS_SIZE) return fail(std::string("cannot read the classes' names from ") + argv[1]);

  // 0 asks for a thread on each core.
  std::unique_ptr<resnet18, void (*)(resnet18 *)> model(resnet18_create(0), resnet18_destroy);
  if (!model) return fail(std::string("cannot create the model: ") + std::strerror(errno));

  std::vector<uint8_t> frame(RESNET18_IMAGE_SIZE);
  std::vector<float> logits(RESNET18_LOGITS_SIZE);
  while (size_t size = std::fread(frame.data(), 1, frame.size(), stdin)) {
    if (size != frame.size()) return fail("a frame has " + std::to_string(frame.size()) + " bytes, not " + std::to_string(size));
    // One call converts the colours, crops, scales, normalizes and runs the network.
    if (int status = resnet18_run(model.get(), frame.data(), logits.data())) return fail(resnet18_error(status));

    auto best = std::max_element(logits.begin(), logits.end());
    float sum = 0;  // softmax's divisor
    for (float logit : logits) sum += std::exp(logit - *best);
    std::printf("%s (%.0f%%)\n", names[best - logits.begin()].c_str(), 100 / sum);
    std::fflush(stdout);
  }
}
