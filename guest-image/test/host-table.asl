/* Bytecode that stops the VM with code 0x50 as soon as it is loaded. */
DefinitionBlock ("", "SSDT", 2, "HOST", "STOP", 1)
{
    OperationRegion (EXIT, SystemIO, 0xF4, 1)
    Field (EXIT, ByteAcc, NoLock, Preserve) { CODE, 8 }
    CODE = 0x50
}
