/* Moves packed weights onto huge pages. A step reads each weight once, so small pages miss the TLB all the way. */
#include "bridge.h"

#ifdef __linux__
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, WORTH_MOVING = 512 << 10, COLLAPSE = 25 /* MADV_COLLAPSE, since Linux 6.1 */ };

void seqx_gather_pages(const Node *node) {
    const Signature *signature = node->op->signature;
    for (int i = 0; i < signature->inputs; i++) {
        if (!node->constant[i] || signature->tensors[i].type != TYPE_UINT8 || node->shapes[i].rank > MAX_RANK) continue;
        size_t bytes = 1;
        for (size_t axis = 0; axis < node->shapes[i].rank; axis++) bytes *= node->shapes[i].axes[axis];
        /* This is only advice: no contents change, and a page that cannot move stays as it is. */
        uintptr_t data = (uintptr_t)node->slots[i].data, first = data & -(uintptr_t)HUGE_PAGE;
        for (uintptr_t page = first; bytes >= WORTH_MOVING && page < data + bytes; page += HUGE_PAGE)
            madvise((void *)page, HUGE_PAGE, COLLAPSE);
    }
}

#else
void seqx_gather_pages(const Node *node) {}
#endif
