# An APC switched PDU, through Net-SNMP's tools (Debian's package `snmp`).
# The OID is PowerNet-MIB's sPDUOutletCtl, in which 1 is on and 2 is off. Other makes have OIDs of their own.
devices:
  - name: imx-1
    driver: none
    vars: { pdu: 10.0.0.23, outlet: 3, community: private }
    power:
      run:
        on: [snmpset, -v1, -c, "{vars.community}", "{vars.pdu}", ".1.3.6.1.4.1.318.1.1.4.4.2.1.3.{vars.outlet}", i, 1]
        off: [snmpset, -v1, -c, "{vars.community}", "{vars.pdu}", ".1.3.6.1.4.1.318.1.1.4.4.2.1.3.{vars.outlet}", i, 2]
        status:
          [snmpget, -v1, -Oqve, -c, "{vars.community}", "{vars.pdu}", ".1.3.6.1.4.1.318.1.1.4.4.2.1.3.{vars.outlet}"]
      on_pattern: ^1$
      off_pattern: ^2$
      off_time: 5s
