/* The robot of obstacle_filter.py, which writes guard.o, guard.h and network.h, and then compiles this.
 * It reads scenes, each a start and two obstacles' centres, and prints each position on the way. */
#include <math.h>
#include <stdio.h>

#include "guard.h"
#include "network.h"

enum { INPUTS = 6 };

static _Alignas(64) unsigned char workspace[GUARD_WORKSPACE_BYTES];

/* The network sees the position, and where the obstacles are from there. */
static void propose(const double *scene, double *velocity) {
    for (int i = 0; i < GUARD_OUTPUTS; i++) velocity[i] = B2[i];
    for (int unit = 0; unit < HIDDEN; unit++) {
        double sum = B1[unit];
        for (int k = 0; k < INPUTS; k++) sum += W1[unit * INPUTS + k] * (k < 2 ? scene[k] : scene[k] - scene[k % 2]);
        for (int i = 0; i < GUARD_OUTPUTS; i++) velocity[i] += W2[i * HIDDEN + unit] * tanh(sum);
    }
}

static int read_scene(double *scene) {
    for (int k = 0; k < GUARD_PARAMETERS; k++)
        if (scanf("%lf", &scene[k]) != 1) return 0;
    return 1;
}

int main(void) {
    double scene[GUARD_PARAMETERS]; /* As guard.h lists them: "position", and then "obstacles". */
    guard_init(workspace);
    while (read_scene(scene)) {
        for (int step = 0; step < HORIZON; step++) {
            double wanted[GUARD_OUTPUTS], safe[GUARD_OUTPUTS];
            propose(scene, wanted);
            if (guard_project(wanted, scene, safe, workspace) > RULEBOUND_FEASIBLE) safe[0] = safe[1] = 0; /* Stop. */
            scene[0] += SECONDS * safe[0];
            scene[1] += SECONDS * safe[1];
            printf("%.17g %.17g\n", scene[0], scene[1]);
        }
    }
    return 0;
}
