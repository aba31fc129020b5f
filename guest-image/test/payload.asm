; An EFI program that stops the VM with code 0x51. With -DOPTION_ROM, it is a driver in the ROM of
; QEMU's pci-testdev.
bits 64
IMAGE_SIZE equ 0x400

%ifdef OPTION_ROM
SUBSYSTEM equ 11
BLOCKS equ (0x200 + IMAGE_SIZE) / 0x200
        dw 0xaa55, BLOCKS
        dd 0x0ef1                       ; an EFI ROM
        dw SUBSYSTEM, 0x8664, 0         ; x86-64, not compressed
        dq 0
        dw image, pci_data
        align 4, db 0
pci_data:
        db "PCIR"
        dw 0x1b36, 0x0005, 0, 0x18      ; vendor, device, reserved, this structure's size
        dd 0
        dw BLOCKS, 0
        db 3, 0x80                      ; EFI code, and the last image
        align 0x200, db 0
%else
SUBSYSTEM equ 10
%endif

image:  db "MZ"
        times 0x3c - ($ - image) db 0
        dd header - image
header: db "PE", 0, 0
        dw 0x8664, 1                    ; one section
        dd 0, 0, 0
        dw sections - optional, 0x22    ; an executable that may load anywhere
optional:
        dw 0x20b, 0
        dd 0x200, 0, 0, code - image, code - image
        dq 0
        dd 0x200, 0x200                 ; alignment in memory and in the file
        times 16 db 0
        dd IMAGE_SIZE, code - image, 0
        dw SUBSYSTEM, 0
        dq 0, 0, 0, 0
        dd 0, 16
        times 16 dq 0                   ; no data directories
sections:
        db ".text", 0, 0, 0
        dd 0x200, code - image, 0x200, code - image, 0, 0, 0, 0x60000020
        align 0x200, db 0

code:   mov al, 0x51
        out 0xf4, al
        ret
        align 0x200, db 0

%ifdef OPTION_ROM
        align 0x1000, db 0              ; edk2 takes the smallest ROM, of 2 KiB, for none
%endif
