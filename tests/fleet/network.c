// Preloaded into a proxy under test, so that its names and pod addresses all stay on loopback.
//
// A name resolves to the addresses in the file $TEST_HOSTS/NAME, and no DNS server is asked.
// Kubernetes refuses loopback endpoints, so the documentation range 192.0.2.x stands for 127.0.0.x.
// With $TEST_NO_IPV6 set, the kernel seems to have been built without IPv6.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST, .ai_socktype = hints->ai_socktype};
    char path[4096], address[64];
    snprintf(path, sizeof path, "%s/%s", getenv("TEST_HOSTS"), name);
    FILE *file = fopen(path, "r");
    if (!file) return real(name, service, &numeric, found);
    struct addrinfo **last = found;
    *found = NULL;
    while (fscanf(file, "%63s", address) == 1 && real(address, service, &numeric, last) == 0)
        last = &(*last)->ai_next;
    fclose(file);
    return *found ? 0 : EAI_NONAME;
}

int connect(int socket, const struct sockaddr *address, socklen_t length) {
    __typeof__(connect) *real = dlsym(RTLD_NEXT, "connect");
    if (address->sa_family != AF_INET) return real(socket, address, length);
    struct sockaddr_in local = *(const struct sockaddr_in *)address;
    uint32_t ip = ntohl(local.sin_addr.s_addr);
    if (ip >> 8 == 0xC00002) local.sin_addr.s_addr = htonl(0x7F000000 | (ip & 0xFF));
    return real(socket, (struct sockaddr *)&local, sizeof local);
}

int socket(int family, int type, int protocol) {
    __typeof__(socket) *real = dlsym(RTLD_NEXT, "socket");
    if (family != AF_INET6 || !getenv("TEST_NO_IPV6")) return real(family, type, protocol);
    errno = EAFNOSUPPORT;
    return -1;
}
