// Preloaded into llama-server, it makes every decode round take SLOWER_BY of its time longer.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <time.h>

enum { LONGEST_ROUND = 8 };  // tokens; a larger batch is a prefill
static const double LONGEST_GAP_S = 0.003;  // between two passes of one request

struct batch { int n_tokens; void *arrays[6]; };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int llama_decode(void *context, struct batch batch) {
    static int (*decode)(void *, struct batch);
    static double share, last_end;
    if (!decode) {
        decode = dlsym(RTLD_NEXT, "llama_decode");
        share = atof(getenv("SLOWER_BY"));
    }
    double start = now() - last_end < LONGEST_GAP_S ? last_end : now();
    int status = decode(context, batch);
    double until = now() + (batch.n_tokens <= LONGEST_ROUND ? share * (now() - start) : 0);
    while (now() < until) {}
    last_end = now();
    return status;
}
