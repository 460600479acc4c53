@ Firmware for Arm's MPS2 board with a Cortex-M3. What is typed on the console (UART 0) goes to the other board over
@ the link (UART 1). Each line that arrives on the link is printed as "received: LINE", and counted in `received`.
@ It is in assembly because Debian's assembler is a 3 MB download, and its C compiler 49 MB.

        .syntax unified
        .cpu    cortex-m3
        .thumb

        .equ    CONSOLE, 0x40004000
        .equ    LINK, 0x40005000
        .equ    DATA, 0x00              @ A UART's registers
        .equ    STATE, 0x04
        .equ    CTRL, 0x08
        .equ    INTCLEAR, 0x0c
        .equ    BAUDDIV, 0x10
        .equ    TX_FULL, 1              @ Bits of STATE
        .equ    RX_FULL, 2
        .equ    NVIC_ENABLE, 0xe000e100
        .equ    NVIC_UNPEND, 0xe000e280
        .equ    RX_IRQS, 0b101
        .equ    LINE_MAX, 120

        .macro  function name
        .global \name
        .thumb_func
\name:
        .endm

        .text
        .word   0x20010000              @ The stack
        .word   reset

function reset
        cpsid   i                       @ An interrupt only ends `wfi`, so none needs a handler
        ldr     r4, =CONSOLE
        ldr     r5, =LINK
        movs    r6, #0                  @ The length of `line`
        ldr     r0, =received
        str     r6, [r0]
        movs    r0, #217                @ 115200 baud from 25 MHz
        str     r0, [r4, #BAUDDIV]
        str     r0, [r5, #BAUDDIV]
        movs    r0, #0b1011             @ Transmit, receive, and interrupt on receiving
        str     r0, [r4, #CTRL]
        str     r0, [r5, #CTRL]
        ldr     r0, [r4, #DATA]         @ QEMU passes input on only after a first read
        ldr     r0, [r5, #DATA]
        ldr     r0, =NVIC_ENABLE
        movs    r1, #RX_IRQS
        str     r1, [r0]
        ldr     r2, =banner
        bl      print

function main_loop
        movs    r0, #RX_FULL            @ Cleared before looking, so a byte that comes later ends `wfi`
        str     r0, [r4, #INTCLEAR]
        str     r0, [r5, #INTCLEAR]
        ldr     r0, =NVIC_UNPEND
        movs    r1, #RX_IRQS
        str     r1, [r0]
        ldr     r0, [r5, #STATE]
        tst     r0, #RX_FULL
        bne     from_link
        ldr     r0, [r4, #STATE]
        tst     r0, #RX_FULL
        bne     from_console
        wfi
        b       main_loop

function from_console
        ldr     r0, [r4, #DATA]
        mov     r1, r5
        bl      put
        mov     r1, r4
        bl      put
        cmp     r0, #'\r'
        bne     main_loop
        movs    r0, #'\n'
        bl      put
        b       main_loop

function from_link
        ldr     r0, [r5, #DATA]
        ldr     r1, =line
        cmp     r0, #'\r'
        it      ne
        cmpne   r0, #'\n'
        beq     1f
        cmp     r6, #LINE_MAX           @ The rest of a longer line is dropped
        itt     lo
        strblo  r0, [r1, r6]
        addlo   r6, #1
        b       main_loop
1:      cmp     r6, #0
        beq     main_loop
        movs    r0, #0
        strb    r0, [r1, r6]
        movs    r6, #0
        bl      on_line
        b       main_loop

@ Counts and prints `line`.
function on_line
        push    {lr}
        ldr     r1, =received
        ldr     r0, [r1]
        adds    r0, #1
        str     r0, [r1]
        ldr     r2, =prefix
        bl      print
        ldr     r2, =line
        bl      print
        ldr     r2, =newline
        bl      print
        pop     {pc}

@ Prints the string at r2 on the console.
function print
        push    {lr}
        mov     r1, r4
1:      ldrb    r0, [r2], #1
        cbz     r0, 2f
        bl      put
        b       1b
2:      pop     {pc}

@ Sends the byte in r0 on the UART at r1.
function put
        ldr     r3, [r1, #STATE]
        tst     r3, #TX_FULL
        bne     put
        str     r0, [r1, #DATA]
        bx      lr

        .ltorg
banner: .asciz  "\r\nCortex-M3 ready. Type a line to send it to the other board.\r\n"
prefix: .asciz  "received: "
newline: .asciz "\r\n"

        .bss
        .global received, line
received: .space 4
line:   .space  LINE_MAX + 1
