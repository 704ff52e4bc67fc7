// float32 to e4m3fn, to nearest even and saturating. Combinational. Define a BUG_ macro to plant that bug.
module f32_to_e4m3fn (
    input  wire [31:0] x,
    output wire [ 7:0] code
);
    wire [7:0] field = x[30:23];
    wire       nan = &field && |x[22:0];

    // e4m3fn's least normal, 2^-6, has float32 field 121. Below it the significand moves right.
    wire        normal = field >= 8'd121;
    wire [ 2:0] shift = normal ? 3'd0 : field < 8'd116 ? 3'd5 : 8'd121 - field;
    wire [28:0] aligned = {1'b1, x[22:0], 5'b0} >> shift;

    wire [3:0] kept = aligned[28:25];
    wire       guard = aligned[24];
    wire       sticky = |aligned[23:0];
`ifdef BUG_SHORT_STICKY
    wire round_up = guard & ((|aligned[23:16]) | kept[0]);
`elsif BUG_TIES_AWAY
    wire round_up = guard;
`else
    wire round_up = guard & (sticky | kept[0]);
`endif

    // The leading one of `kept`, and any carry out of it, add into the exponent.
    wire [ 7:0] binade = normal ? field - 8'd121 : 8'd0;
    wire [10:0] rounded = {binade, 3'b0} + kept + round_up;
`ifdef BUG_CLAMP_TO_NAN
    wire [6:0] magnitude = rounded > 11'h7e ? 7'h7f : rounded[6:0];
`else
    wire [6:0] magnitude = rounded > 11'h7e ? 7'h7e : rounded[6:0];
`endif

    assign code = {x[31], nan ? 7'h7f : magnitude};
endmodule
