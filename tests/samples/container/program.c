/* The sample image's one file: gcc -Os -static -nostdlib -fno-stack-protector -fno-builtin -s -Wl,-n program.c */

static long call(long number, long a, long b, long c) {
    long result;
    __asm__ volatile("syscall" : "=a"(result) : "a"(number), "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return result;
}

static char buffer[1 << 20];

static long read_all(long file) {
    long length = 0, more;
    while ((more = call(0, file, (long)buffer + length, sizeof buffer - length)) > 0) length += more;
    return length;
}

static long append_to(const char *path) { return call(2, (long)path, 02101, 0644); }

/* Adds a line to the file, and prints it all. */
static void count(const char *path) {
    call(1, append_to(path), (long)"run\n", 4);
    call(1, 1, (long)buffer, read_all(call(2, (long)path, 0, 0)));
}

/* Posts the buffer's first bytes to a route of six characters, and writes the answer's body. */
static void post(const char *route, long length, long out) {
    static char address[110] = "\1\0/run/tcx/api.sock", head[] = "POST /v1/...... HTTP/1.0\r\nContent-Length: 000\r\n\r\n";
    long socket = call(41, 1, 1, 0), at = 0;
    for (int i = 0; i < 6; i++) head[9 + i] = route[i];
    for (long i = 44, rest = length; i > 41; i--, rest /= 10) head[i] = '0' + rest % 10;
    call(42, socket, (long)address, sizeof address);
    call(1, socket, (long)head, sizeof head - 1);
    call(1, socket, (long)buffer, length);
    length = read_all(socket);
    while (at < length && !(buffer[at] == '\n' && buffer[at + 1] == '\r')) at++;
    call(1, out, (long)buffer + at + 3, length - at - 3);
}

void _start(void) {
    long sealed = call(2, (long)"/data/sealed", 0, 0);
    count("/runs");
    count("/data/runs");
    if (sealed < 0) {
        post("seal?&", 4, append_to("/data/sealed"));
        post("attest", 0, append_to("/data/bundle.json"));
    } else {
        post("unseal", read_all(sealed), 1);
    }
    call(60, 0, 0, 0);
}
