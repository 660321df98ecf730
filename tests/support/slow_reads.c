/* Preloaded, this makes a forked child win the race for its parent's bytes, which it rarely does on an idle machine.
 *
 * The parent waits before each read, so that a read is often queued at the moment of a fork. The child waits after
 * it has started each of its first two threads, so that they get to run that read before the socket is closed.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#define DELAY_MICROSECONDS 2000

static pid_t parent;
static int threads_in_child;

__attribute__((constructor)) static void note_parent(void) {
    parent = getpid();
}

ssize_t recvmsg(int socket, struct msghdr *message, int flags) {
    static __typeof__(recvmsg) *original;
    if (!original)
        original = dlsym(RTLD_NEXT, "recvmsg");
    if (getpid() == parent)
        usleep(DELAY_MICROSECONDS);
    return original(socket, message, flags);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
    static __typeof__(pthread_create) *original;
    if (!original)
        original = dlsym(RTLD_NEXT, "pthread_create");
    int result = original(thread, attributes, run, argument);
    if (getpid() != parent && threads_in_child++ < 2)
        usleep(DELAY_MICROSECONDS);
    return result;
}
